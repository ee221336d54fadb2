#include "comm/control/messages.h"
#include "fuzz/target.h"

namespace bevatron::test {

FuzzTarget rendezvous_target() {
  FuzzTarget target{.name = "rendezvous"};
  for (const Message& message : std::initializer_list<Message>{
           Greeting{.challenge = "abc"}, Proof{"def", "012"}, Sealed{"box"}, Introduction{"job"},
           Hello{"job", 1, 2, "host", "0-3", {{"--lr", "0.1"}}}, Welcome{1, 2, 2, "address"},
           Parcels{{"one", "two"}}, Heartbeat{}, RankOutcome{1, "why"}, Verdict{2, "why", true},
           Farewell{}}) {
    target.seeds.push_back(encode_message(message) + encode_message(Farewell{}));
  }
  target.parse = [](std::string_view input) {
    for (size_t before = input.size(); const auto message = parse_message(input);) {
      require(encode_message(*message).size() == before - input.size(),
              "a message is as long as its encoding");
      before = input.size();
    }
  };
  return target;
}

}  // namespace bevatron::test
