#include "formats/torch/distributed_reader.h"

#include "checkpoint/folders.h"

namespace bevatron {
namespace {

using Dims = std::vector<int64_t>;

bool lies_inside(const DistributedCheckpoint::Chunk& chunk, const Dims& dims) {
  if (chunk.origin.size() != dims.size() || chunk.values.dims.size() != dims.size()) return false;
  for (size_t axis = 0; axis < dims.size(); ++axis) {
    const int64_t origin = chunk.origin[axis];
    if (origin < 0 || origin > dims[axis] - chunk.values.dims[axis]) return false;
  }
  return true;
}

}  // namespace

DistributedCheckpoint::DistributedCheckpoint(const Path& folder) {
  treating_errors_as_damage(
      [&] { read_metadata(folder, text_of(MappedFile(folder / ".metadata"))); });
}

void DistributedCheckpoint::read_metadata(const Path& folder, std::string_view bytes) {
  const std::string origin = folder / ".metadata";
  ByteCursor cursor(bytes, origin);
  const Pickle pickle(cursor);
  const PickleFields metadata(pickle.root(), origin);

  const PickleValue& items = metadata["state_dict_metadata"].value();
  for (const auto& [name, item] : items.entries) {
    const PickleFields fields(*item, origin);
    if (!fields.has("size")) continue;
    dims_[name->text] = fields.get<Dims>("size");
    if (!element_count(dims_[name->text])) {
      fail("{}: no tensor can have the shape of {}", origin, name->text);
    }
  }

  std::map<std::string, std::shared_ptr<const Path>> files;
  const PickleValue& storage = metadata["storage_data"].value();
  for (const auto& [key, value] : storage.entries) {
    const PickleFields index(*key, origin);
    const PickleFields place(*value, origin);
    const auto name = place.get<std::string>("relative_path");
    if (name.find('/') != name.npos) fail("{} points outside its folder, at {}", origin, name);
    if (!files.contains(name)) files[name] = std::make_shared<const Path>(folder / name);
    places_[index.get<std::string>("fqn")].push_back({index.get("offset", Dims()), files[name],
                                                      place.get<int64_t>("offset"),
                                                      place.get<int64_t>("length")});
  }
}

std::vector<std::string> DistributedCheckpoint::tensor_names() const {
  std::vector<std::string> names;
  names.reserve(dims_.size());
  for (const auto& [name, dims] : dims_) names.push_back(name);
  return names;
}

std::optional<std::string> DistributedCheckpoint::first_tensor(const std::string& prefix) const {
  const auto found = dims_.lower_bound(prefix);
  if (found == dims_.end() || !found->first.starts_with(prefix)) return std::nullopt;
  return found->first;
}

bool DistributedCheckpoint::has_prefix(const std::string& prefix) const {
  const auto found = places_.lower_bound(prefix);
  return found != places_.end() && found->first.starts_with(prefix);
}

TorchFile DistributedCheckpoint::open(const Place& place) {
  return treating_errors_as_damage([&] {
    const MappedFile mapped(*place.file);
    const ByteCursor start(text_of(mapped), place.file->native());
    TorchFile file(start.at(place.offset).take(place.length), place.file, place.offset);
    records_.insert(records_.end(), file.records().begin(), file.records().end());
    return file;
  });
}

DistributedCheckpoint::Array DistributedCheckpoint::tensor(const std::string& name) {
  Array array{dims_.at(name)};
  for (const Place& place : places_[name]) {
    const TorchFile file = open(place);
    const auto values = file.tensor(file.root().value(), name);
    if (values) array.chunks.push_back({place.origin, *values});
    if (!values || !lies_inside(array.chunks.back(), array.dims)) {
      fail<DamagedCheckpoint>("{} is damaged: its chunk of {} does not fit that tensor",
                              place.file->string(), name);
    }
  }
  return array;
}

std::optional<TorchFile> DistributedCheckpoint::object(const std::string& name) {
  const auto places = places_.find(name);
  if (places == places_.end() || places->second.empty()) return std::nullopt;
  return open(places->second.front());
}

}  // namespace bevatron
