#include "formats/torch/torch_reader.h"

#include <algorithm>

#include "checkpoint/folders.h"
#include "formats/torch/torch_types.h"
#include "formats/torch/zip_format.h"

namespace bevatron {
namespace {

using Kind = PickleValue::Kind;
using Values = std::vector<const PickleValue*>;

constexpr std::string_view kLegacyMagic = "\x6C\xFC\x9C\x46\xF9\x20\x6A\xA8\x50\x19";

/// A persistent id is ("storage", class, key, device, element count, ...).
struct StorageId {
  const PickleValue* type;
  std::string_view key;
};

std::optional<StorageId> storage_id(const PickleValue& value) {
  if (value.kind != Kind::persistent) return std::nullopt;
  const Values& id = value.arguments->items;
  if (id.size() < 5 || id[0]->text != "storage") return std::nullopt;
  return StorageId{id[1], id[2]->text};
}

DType dtype_named(const PickleValue& type, const Path& file, std::string_view tensor) {
  for (const TorchType& known : kTorchTypes) {
    if (type.kind == Kind::name && (type.text == known.storage || type.text == known.name)) {
      return known.dtype;
    }
  }
  fail("{}: {} has the type {}, which is not supported", file.string(), tensor, type.text);
}

/// The arguments (storage, offset, sizes, strides, ...) that rebuild a tensor; null for others.
const Values* rebuild_arguments(const PickleValue& value) {
  const PickleValue* call = &value;
  if (call->kind == Kind::object && call->maker->text.starts_with("torch._utils._rebuild_param") &&
      !call->arguments->items.empty()) {
    call = call->arguments->items[0];
  }
  if (call->kind != Kind::object) return nullptr;
  const PickleValue* maker = call->maker;
  const Values* arguments = &call->arguments->items;
  // A tensor with attributes, as Megatron's have, is (maker, class, arguments, attributes).
  if (maker->text.starts_with("torch._tensor._rebuild_from_type") && arguments->size() >= 3) {
    maker = (*arguments)[0];
    arguments = &(*arguments)[2]->items;
  }
  return maker->text.starts_with("torch._utils._rebuild_tensor") ? arguments : nullptr;
}

/// Whether the storage's `capacity` elements hold all of the tensor's, and are no fewer.
bool fits(const TorchTensor& tensor, int64_t first, int64_t capacity) {
  const auto count = element_count(tensor.dims);
  if (!count || tensor.dims.size() != tensor.strides.size() || first < 0 || first > capacity) {
    return false;
  }
  int64_t last = first;
  for (size_t axis = 0; axis < tensor.dims.size(); ++axis) {
    const auto reach = element_count(std::array{tensor.dims[axis], tensor.strides[axis]});
    if (!reach || last > kMaxElements) return false;
    last += *reach - tensor.strides[axis];
  }
  return *count == 0 || (last < capacity && *count <= capacity);
}

}  // namespace

TorchTensor TorchTensor::at(int64_t index) const {
  require(!dims.empty() && index >= 0 && index < dims[0], "index outside a stored tensor");
  return {file, offset + index * strides[0] * size_of(dtype), dtype,
          std::vector(dims.begin() + 1, dims.end()),
          std::vector(strides.begin() + 1, strides.end())};
}

FileMatrix TorchTensor::matrix(std::string_view name) const {
  const std::optional<Shape> shape = weight_shape(dims);
  if (!shape) {
    fail("{}: {} has {} dimensions, so it belongs to an architecture that is not supported",
         file->string(), name, dims.size());
  }
  if (dims.empty()) return {file, offset, dtype, {1}, 1};
  if (dims.size() == 1) return {file, offset, dtype, {dims[0]}, strides[0]};
  if (dims.size() < 4)
    return {file, offset, dtype, *shape, strides[dims.size() - 2], strides.back()};
  int64_t step = 1;
  for (size_t axis = dims.size() - 1; axis > 0; step *= dims[axis--]) {
    if (dims[axis] == 1 || strides[axis] == step) continue;
    fail("{}: {} is stored channels-last; save it again after .contiguous()", file->string(), name);
  }
  return {file, offset, dtype, *shape, strides[0]};
}

TorchFile TorchFile::open(const Path& path) {
  if (!is_present(path)) fail<DamagedCheckpoint>("{} is missing", path.string());
  const MappedFile mapped(path);
  return treating_errors_as_damage(
      [&] { return TorchFile(text_of(mapped), std::make_shared<const Path>(path), 0); });
}

TorchFile::TorchFile(std::string_view bytes, std::shared_ptr<const Path> file, int64_t offset)
    : file_(std::move(file)) {
  if (bytes.starts_with(packed(zip::kLocalHeader))) {
    read_zip(bytes, offset);
  } else if (bytes.substr(0, 32).find(kLegacyMagic) != bytes.npos) {
    read_legacy(bytes, offset);
  } else {
    fail(
        "{} does not start as torch.save's files do; is it an unfinished download or a Git LFS "
        "pointer?",
        file_->string());
  }
}

void TorchFile::read_zip(std::string_view bytes, int64_t offset) {
  records_ = list_zip(bytes, file_);
  for (ZipRecord& record : records_) {
    const std::string_view content = bytes.substr(record.offset, record.size);
    const std::string name = record.name.substr(record.name.find('/') + 1);
    record.offset += offset;
    if (name.starts_with("data/")) {
      storages_[name.substr(name.find('/') + 1)] = {record.offset, record.size};
    } else if (name == "data.pkl" && !pickle_) {
      record.expect_crc(zip::crc(0, std::as_bytes(std::span(content))));
      ByteCursor cursor(content, file_->native());
      pickle_.emplace(cursor);
    } else if (name == "byteorder" && content != "little") {
      fail("{} comes from a big-endian machine, which is not supported", file_->string());
    }
  }
  if (!pickle_) fail("{} is a zip archive, but has no data.pkl", file_->string());
}

void TorchFile::read_legacy(std::string_view bytes, int64_t offset) {
  ByteCursor cursor(bytes, file_->native());
  const Pickle magic(cursor);
  const Pickle version(cursor);
  const Pickle machine(cursor);
  pickle_.emplace(cursor);
  const Pickle keys(cursor);

  // Storages follow, each after its element count, so only the ids tell where each one ends.
  std::map<std::string_view, const PickleValue*> types;
  for (const PickleValue& value : pickle_->values()) {
    if (const auto id = storage_id(value)) types.emplace(id->key, id->type);
  }
  for (const PickleValue* key : keys.root().items) {
    const auto type = types.find(key->text);
    const auto count = cursor.read<uint64_t>();
    if (type == types.end() || count > kMaxElements) {
      fail("{} is damaged at byte {}", file_->string(), cursor.position());
    }
    const int64_t start = offset + cursor.position();
    const int64_t size = size_of(dtype_named(*type->second, *file_, "a tensor"));
    storages_[key->text] = {start, std::ssize(cursor.take(count * size))};
  }
}

std::optional<TorchTensor> TorchFile::tensor(const PickleValue& value,
                                             std::string_view name) const {
  const Values* arguments = rebuild_arguments(value);
  if (arguments == nullptr) return std::nullopt;
  const auto expect = [&](bool sound) {
    if (sound) return;
    fail<DamagedCheckpoint>("{} is damaged: {} does not fit its storage", file_->string(), name);
  };
  expect(arguments->size() >= 4);
  const auto id = storage_id(*(*arguments)[0]);
  const PickleValue& first = *(*arguments)[1];
  const auto dims = (*arguments)[2]->integers();
  const auto strides = (*arguments)[3]->integers();
  expect(id && storages_.contains(id->key) && first.kind == Kind::integer && dims && strides);

  // The third version of the call has an untyped storage, and a dtype as its seventh argument.
  const bool untyped = arguments->size() > 6 && (*arguments)[6]->kind == Kind::name;
  const DType dtype = dtype_named(untyped ? *(*arguments)[6] : *id->type, *file_, name);
  const Storage& storage = storages_.find(id->key)->second;
  TorchTensor tensor{file_, storage.offset, dtype, *dims, *strides};
  expect(fits(tensor, first.integer, storage.bytes / size_of(dtype)));
  tensor.offset += first.integer * size_of(dtype);
  return tensor;
}

double TorchFile::number(const PickleFields& parent, std::string_view key) const {
  const auto stored = tensor(parent[key].value(), key);
  if (!stored || element_count(stored->dims) != 1) return parent.get<double>(key);
  double value = 0;
  TiledMatrix(stored->matrix(key)).read(0, 0, Tensor::borrow(std::span(&value, 1)));
  return value;
}

}  // namespace bevatron
