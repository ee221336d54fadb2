#include "checkpoint/native/heritage_folder.h"

#include <nlohmann/json.hpp>

#include "checkpoint/folders.h"
#include "checkpoint/native/checksum.h"
#include "checkpoint/native/fields.h"
#include "checkpoint/rectangles.h"

namespace bevatron {
namespace {

constexpr std::string_view kHeritageFolder = "heritage";
constexpr std::string_view kCarriedName = "carried.safetensors";

CarriedTensor parse_carried(const JsonField& fields, const Path& file, int64_t file_size) {
  fields.expect_only({"tensor", "dtype", "shape", "offset", "checksum"});
  SafetensorsEntry entry{.name = fields["tensor"].as<std::string>(),
                         .dtype = parse_dtype(fields["dtype"]),
                         .offset = fields["offset"].integer_in(0, kMaxElements)};
  for (const JsonField& size : fields["shape"].items()) entry.dims.push_back(size.as<int64_t>());
  if (!element_count(entry.dims)) fields["shape"].refuse("no tensor can have that shape");
  if (entry.offset + entry.byte_count() > file_size) {
    fail("{} is damaged: it ends before {} does", file.string(), entry.name);
  }
  return {file, std::move(entry), parse_checksums(fields["checksum"], 1)[0]};
}

}  // namespace

OrderedJson write_heritage(const Heritage& heritage, CarriedTensors& carried,
                           const Path& checkpoint) {
  const Path folder = checkpoint / kHeritageFolder;
  create_folder(folder);
  OrderedJson files = OrderedJson::array();
  for (const auto& [name, contents] : heritage.files) {
    write_durably(folder / name, contents);
    files.push_back({{"file", name}, {"checksum", checksum_text(checksum_of(contents))}});
  }
  if (!carried.all().empty()) carried.move_to(folder / kCarriedName);
  sync_folder(folder);
  OrderedJson tensors = OrderedJson::array();
  for (const auto& [file, entry, checksum] : carried.all()) {
    tensors.push_back({{"tensor", entry.name},
                       {"dtype", name_of(entry.dtype)},
                       {"shape", entry.dims},
                       {"offset", entry.offset},
                       {"checksum", checksum_text(checksum.value())}});
  }
  std::map<std::string, std::string> other_dtypes;  // An OrderedJson searches at each insertion.
  for (const auto& [name, dtype] : heritage.other_dtypes) other_dtypes[name] = name_of(dtype);
  OrderedJson fields{{"files", files},
                     {"dtype", name_of(heritage.dtype)},
                     {"other_dtypes", other_dtypes},
                     {"body_prefix", heritage.body_prefix},
                     {"tensors", tensors}};
  if (!heritage.other_names.empty()) fields["other_names"] = heritage.other_names;
  return fields;
}

Heritage read_heritage(const JsonField& fields, const Path& checkpoint) {
  const Path folder = checkpoint / kHeritageFolder;
  Heritage heritage{.dtype = parse_dtype(fields["dtype"]),
                    .body_prefix = fields["body_prefix"].as<std::string>()};
  for (const auto& [name, dtype] : fields["other_dtypes"].members()) {
    heritage.other_dtypes[name] = parse_dtype(dtype);
  }
  if (const auto names = fields.find("other_names")) {
    for (const JsonField& name : names->items())
      heritage.other_names.insert(name.as<std::string>());
  }
  for (const JsonField& entry : fields["files"].items()) {
    const Path file = folder / parse_file_name(entry["file"]);
    const std::string& contents = heritage.files[file.filename()] =
        read_file(file, kMaxSettingsBytes);
    if (checksum_of(contents) != parse_checksums(entry["checksum"], 1)[0]) {
      fail("{} is damaged: it does not match its checksum", file.string());
    }
  }
  const std::vector<JsonField> tensors = fields["tensors"].items();
  const Path file = folder / kCarriedName;
  const int64_t file_size = tensors.empty() ? 0 : File::open_for_reading(file).size();
  for (const JsonField& tensor : tensors) {
    heritage.tensors.push_back(parse_carried(tensor, file, file_size));
  }
  return heritage;
}

}  // namespace bevatron
