#include "base/error.h"
#include "fuzz/target.h"
#include "report/page.h"

namespace bevatron::test {

FuzzTarget metrics_target(const Path& scratch) {
  return {"metrics",
          {R"({"iteration": 1, "loss": 2.5, "lr": 1e-3, "grad_norm": null, "z_loss": 0.1,)"
           R"( "consumed_tokens": 8, "step_seconds": 0.5, "tokens_per_expert": [[1, 7]]})",
           R"({"iteration": 2, "valid_loss": 2, "valid_sets": {"</script>": 1.5}})"
           "\n"
           R"({"iteration": 2, "task": "a", "acc": 0.25})"},
          [file = scratch / "metrics.jsonl"](std::string_view input) {
            replace_file(file, input);
            const RunHistory run = read_history(file, {});
            const std::string page = report_page("run", {&run, 1});
            require(page.find("\"</script") == page.npos, "a name stays text in the page");
          }};
}

}  // namespace bevatron::test
