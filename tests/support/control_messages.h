#pragma once

#include <vector>

#include "comm/control/messages.h"

namespace bevatron::test {

inline std::vector<Message> one_message_of_each_kind() {
  return {Greeting{.challenge = "abc"},
          Proof{"def", "012"},
          Sealed{"box"},
          Introduction{"job", "10.0.0.1"},
          Hello{"job",
                kMaxWorldSize - 1,
                kMaxWorldSize,
                "host",
                "0,1,",
                {{"--lr", "0.1"}, {"--bf16", ""}},
                {2, "bad flag"},
                "here"},
          Referral{{0, "there"}, "host", {{1, "a"}, {kMaxWorldSize - 1, ""}}, true},
          Join{3, Purpose::tensors, "host"},
          Settled{},
          Welcome{{{1, 2, 2}, {0, 1, 1}}},
          CallRequest{kMaxWorldSize - 1, {2, "here"}},
          Summons{5},
          Testimony{5, {{"gradients", kNoRank}, true, 1.5}},
          Heartbeat{{true, 1, kNoRank, 2}},
          JobVerdict{1, "no space", false, 1, "host"},
          Farewell{}};
}

}  // namespace bevatron::test
