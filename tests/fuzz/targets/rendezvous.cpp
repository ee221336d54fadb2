#include "fuzz/target.h"
#include "support/control_messages.h"

namespace bevatron::test {

FuzzTarget rendezvous_target() {
  FuzzTarget target{.name = "rendezvous"};
  for (const Message& message : one_message_of_each_kind()) {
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
