#include "formats/torch/torch_writer.h"

#include <algorithm>
#include <bit>

#include "formats/torch/byte_cursor.h"
#include "formats/torch/pickle_opcodes.h"
#include "formats/torch/torch_types.h"
#include "formats/torch/zip_writer.h"

namespace bevatron {
namespace {

const TorchType& torch_type(DType dtype) {
  return *std::ranges::find(kTorchTypes, dtype, &TorchType::dtype);
}

}  // namespace

Pickled::Pickled() : code_(packed(Opcode::none)) {}

Pickled::Pickled(bool value) : code_(packed(value ? Opcode::newtrue : Opcode::newfalse)) {}

Pickled::Pickled(int64_t value)
    : code_(std::in_range<int32_t>(value) ? packed(Opcode::binint, static_cast<int32_t>(value))
                                          : packed(Opcode::long1, uint8_t{sizeof value}, value)) {}

Pickled::Pickled(double value)
    : code_(packed(Opcode::binfloat, __builtin_bswap64(std::bit_cast<uint64_t>(value)))) {}

Pickled::Pickled(std::string_view value)
    : code_(packed(Opcode::binunicode, static_cast<uint32_t>(value.size())).append(value)) {}

Pickled Pickled::of_code(std::string code) {
  Pickled value;
  value.code_ = std::move(code);
  return value;
}

Pickled Pickled::tuple(const std::vector<Pickled>& items) {
  std::string code = packed(Opcode::mark);
  for (const Pickled& item : items) code += item.code_;
  return of_code(code + packed(Opcode::tuple));
}

Pickled Pickled::list(const std::vector<Pickled>& items) {
  std::string code = packed(Opcode::empty_list, Opcode::mark);
  for (const Pickled& item : items) code += item.code_;
  return of_code(code + packed(Opcode::appends));
}

Pickled Pickled::dict(const Entries& entries) {
  std::string code = packed(Opcode::empty_dict, Opcode::mark);
  for (const auto& [key, value] : entries) code += key.code_ + value.code_;
  return of_code(code + packed(Opcode::setitems));
}

Pickled Pickled::name(std::string_view dotted) {
  const size_t dot = dotted.rfind('.');
  return of_code(packed(Opcode::global) +
                 fmt::format("{}\n{}\n", dotted.substr(0, dot), dotted.substr(dot + 1)));
}

Pickled Pickled::call(std::string_view function, const std::vector<Pickled>& arguments) {
  return of_code(name(function).code_ + tuple(arguments).code_ + packed(Opcode::reduce));
}

Pickled Pickled::arguments(const Entries& attributes) {
  return of_code(name("argparse.Namespace").code_ + packed(Opcode::empty_tuple, Opcode::newobj) +
                 dict(attributes).code_ + packed(Opcode::build));
}

Pickled Pickled::dtype(DType dtype) { return name(torch_type(dtype).name); }

Pickled TorchWriter::tensor(DType dtype, const std::vector<int64_t>& dims, Producer producer) {
  require(!torch_type(dtype).storage.empty(), "PyTorch has no storage class for this type");
  std::vector<Pickled> strides(dims.size());
  int64_t count = 1;
  for (size_t axis = dims.size(); axis-- > 0;)
    strides[axis] = std::exchange(count, count * dims[axis]);
  const Pickled id = Pickled::tuple({"storage", Pickled::name(torch_type(dtype).storage),
                                     std::to_string(storages_.size()), "cpu", count});
  storages_.push_back({count * size_of(dtype), std::move(producer)});
  // Storage, offset, sizes, strides, requires_grad, backward hooks.
  return Pickled::call("torch._utils._rebuild_tensor_v2",
                       {Pickled::of_code(id.code_ + packed(Opcode::binpersid)), 0,
                        Pickled::tuple({dims.begin(), dims.end()}), Pickled::tuple(strides), false,
                        Pickled::call("collections.OrderedDict", {})});
}

void TorchWriter::write(const Path& path, const Pickled& root) const {
  ZipWriter zip(path);
  const auto add_text = [&](std::string_view name, std::string_view text) {
    zip.begin_member(name);
    zip.append(std::as_bytes(std::span(text)));
    zip.end_member();
  };
  add_text("archive/data.pkl",
           packed(Opcode::proto, uint8_t{2}) + root.code_ + packed(Opcode::stop));
  add_text("archive/byteorder", "little");
  for (size_t key = 0; key < storages_.size(); ++key) {
    zip.begin_member(fmt::format("archive/data/{}", key));
    int64_t bytes = 0;
    storages_[key].producer([&](const Tensor& run) {
      zip.append(run.bytes());
      bytes += run.byte_count();
    });
    require(bytes == storages_[key].bytes, "a tensor differs from its declaration");
    zip.end_member();
  }
  add_text("archive/version", "3\n");
  zip.finish();
}

}  // namespace bevatron
