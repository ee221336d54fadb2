#pragma once

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "e2e/workspace.h"

namespace bevatron::test::planning {

/// Large enough for the log's tenths of a MiB to resolve a per cent.
inline constexpr std::string_view kRun =
    "--num-layers 4 --hidden-size 128 --num-attention-heads 8 --seq-length 128 "
    "--max-position-embeddings 128 --micro-batch-size 4 --global-batch-size 8 --train-iters 1 "
    "--lr 1e-3 --eval-iters 0 --threads 1 ";
inline constexpr std::string_view kMock = "--mock-data --tokenizer-type ByteTokenizer ";

inline constexpr std::string_view kLlama7B =
    "--num-layers 32 --hidden-size 4096 --num-attention-heads 32 --ffn-hidden-size 11008 --swiglu "
    "--normalization RMSNorm --position-embedding-type rope --untie-embeddings-and-output-weights "
    "--disable-bias-linear --seq-length 4096 --max-position-embeddings 4096 --micro-batch-size 1 "
    "--global-batch-size 64 --bf16 ";

inline constexpr std::string_view kLargeMixture =
    "--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear "
    "--untie-embeddings-and-output-weights --seq-length 4096 --max-position-embeddings 4096 "
    "--micro-batch-size 1 --bf16 --use-distributed-optimizer ";
inline constexpr std::string_view kMixtral8x22B =
    "--num-layers 56 --hidden-size 6144 --ffn-hidden-size 16384 --num-attention-heads 48 "
    "--group-query-attention --num-query-groups 8 --vocab-size 32000 --num-experts 8 ";
inline constexpr std::string_view kQwen235B =
    "--num-layers 94 --hidden-size 4096 --num-attention-heads 64 --kv-channels 128 "
    "--group-query-attention --num-query-groups 4 --qk-layernorm --vocab-size 151936 "
    "--num-experts 128 --moe-router-topk 8 --moe-ffn-hidden-size 1536 ";

inline constexpr std::string_view kLlama3 =
    "--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear "
    "--untie-embeddings-and-output-weights --group-query-attention --num-query-groups 8 "
    "--vocab-size 128256 --seq-length 8192 --max-position-embeddings 131072 --micro-batch-size 1 "
    "--attention-dropout 0 --hidden-dropout 0 --bf16 ";
inline constexpr std::string_view k8B =
    "--num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 ";
inline constexpr std::string_view k70B =
    "--num-layers 80 --hidden-size 8192 --ffn-hidden-size 28672 --num-attention-heads 64 ";
inline constexpr std::string_view k405B =
    "--num-layers 126 --hidden-size 16384 --ffn-hidden-size 53248 --num-attention-heads 128 ";

inline double gibibytes(const Json& bytes) { return bytes.get<double>() / 0x1p30; }
inline bool has_flag(const Json& layout, std::string_view flag) {
  return layout["flags"].get<std::string>().find(flag) != std::string::npos;
}

class Plan : public ::testing::Test, protected TempFolder {
 protected:
  Outcome bevatron(const std::string& words) const { return run("bevatron " + words, path()); }

  Json plan(std::string_view base, std::string_view flags) const {
    const Outcome outcome =
        bevatron(fmt::format("plan --json --device h100 --layouts 0 {} {}", base, flags));
    EXPECT_EQ(outcome.status, 0) << flags << "\n" << outcome.err;
    return parse_json(outcome.out, "the plan");
  }

  void expect_forecast_of_the_peak(const std::string& flags,
                                   const std::string& assumed = "") const {
    const Outcome outcome = bevatron(fmt::format("train {} {}", kRun, flags));
    const Json json = plan(kRun, flags + " " + assumed);
    const auto expect_near = [&](std::string_view label, double bytes) {
      ASSERT_TRUE(mentions(outcome.out, {label})) << flags << "\n" << outcome.err;
      const double measured = std::stod(outcome.out.substr(outcome.out.find(label) + label.size()));
      fmt::print("{:6.1f} MiB, forecast {:+.1f}%; ", measured,
                 100 * (bytes / 0x1p20 / measured - 1));
      EXPECT_NEAR(bytes / 0x1p20, measured, 0.03 * measured) << label << flags;
    };
    expect_near("peak tensor memory of any rank: ", json["peak_bytes_per_rank"]);
    const Json& first = json["stages"][0];
    expect_near("optimizer of the first: ",
                first["peak_bytes"].get<double>() - first["activation_bytes"].get<double>());
    fmt::print("{}\n", flags);
  }

  /// The flags of a listed layout must give just that layout.
  void expect_flags_give(const Json& layout, std::string_view base, const std::string& run) const {
    const Json again = plan(
        base, fmt::format("{} {} --world-size {} --layouts 0", run,
                          layout["flags"].get<std::string>(), layout["world_size"].get<int>()));
    EXPECT_EQ(again["fits"], true) << layout;
    for (const char* field :
         {"tp", "cp", "pp", "dp", "virtual_stages", "zero_stage", "shard_sets", "micro_batch_size",
          "peak_bytes_per_rank", "offloaded_bytes_per_rank"})
      EXPECT_EQ(again[field], layout[field]) << field << layout;
  }
};

}  // namespace bevatron::test::planning
