// Arrow's values as JSON, and as strings.

#include "data/rows/arrow/batch_rows.h"

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <arrow/util/float16.h>
#include <arrow/util/utf8.h>

#include <array>
#include <charconv>
#include <cmath>
#include <optional>

#include "data/rows/json_string.h"

namespace bevatron {
namespace {

using arrow::Array;
using arrow::Type;

template <class Kind>
const Kind& as(const Array& array) {
  return static_cast<const Kind&>(array);
}

/// One value: a place in an array.
struct Cell {
  const Array* array;
  int64_t at;

  /// A dictionary's index and a union's member stand for another value.
  Cell(const Array& owner, int64_t place) : array(&owner), at(place) {
    if (owner.type_id() == Type::DICTIONARY && !owner.IsNull(place)) {
      const auto& indices = as<arrow::DictionaryArray>(owner);
      *this = Cell(*indices.dictionary(), indices.GetValueIndex(place));
    } else if (owner.type_id() == Type::SPARSE_UNION) {
      const auto& members = as<arrow::SparseUnionArray>(owner);
      *this = Cell(*members.field(members.child_id(place)), place);
    } else if (owner.type_id() == Type::DENSE_UNION) {
      const auto& members = as<arrow::DenseUnionArray>(owner);
      *this = Cell(*members.field(members.child_id(place)), members.value_offset(place));
    }
  }

  Type::type type() const { return array->type_id(); }
  bool is_null() const { return array->IsNull(at); }
  template <class Kind>
  auto value() const {
    return as<Kind>(*array).GetView(at);
  }
};

std::optional<std::string_view> string_in(const Cell& cell) {
  switch (cell.type()) {
    case Type::STRING: return cell.value<arrow::StringArray>();
    case Type::LARGE_STRING: return cell.value<arrow::LargeStringArray>();
    case Type::STRING_VIEW: return cell.value<arrow::StringViewArray>();
    default: return std::nullopt;
  }
}

struct Items {
  const Array* values;
  int64_t begin;
  int64_t end;
};

template <class List>
Items items_of(const Cell& cell) {
  const List& list = as<List>(*cell.array);
  const int64_t begin = list.value_offset(cell.at);
  return {list.values().get(), begin, begin + list.value_length(cell.at)};
}

std::optional<Items> list_in(const Cell& cell) {
  switch (cell.type()) {
    case Type::LIST: return items_of<arrow::ListArray>(cell);
    case Type::LARGE_LIST: return items_of<arrow::LargeListArray>(cell);
    case Type::LIST_VIEW: return items_of<arrow::ListViewArray>(cell);
    case Type::LARGE_LIST_VIEW: return items_of<arrow::LargeListViewArray>(cell);
    case Type::FIXED_SIZE_LIST: return items_of<arrow::FixedSizeListArray>(cell);
    default: return std::nullopt;
  }
}

class JsonWriter {
 public:
  explicit JsonWriter(std::string& json) : json_(json) {}

  /// A table has every key in every row, so a null member is one that the row did not have.
  void object(const arrow::FieldVector& fields, const arrow::ArrayVector& members, int64_t at) {
    json_ += '{';
    for (size_t k = 0; k < fields.size(); ++k) {
      const Cell member(*members[k], at);
      if (member.is_null()) continue;
      separate('{');
      append_json_string(fields[k]->name(), json_);
      json_ += ':';
      value(member);
    }
    json_ += '}';
  }

 private:
  void value(const Cell& cell) {
    if (cell.is_null()) return add("null");
    if (const auto text = string_in(cell)) return append_json_string(*text, json_);
    if (const auto items = list_in(cell)) return list(*items);
    switch (cell.type()) {
      case Type::STRUCT:
        return object(cell.array->type()->fields(), as<arrow::StructArray>(*cell.array).fields(),
                      cell.at);
      case Type::MAP: return map(cell);
      case Type::EXTENSION: return extension(as<arrow::ExtensionArray>(*cell.array), cell.at);
      case Type::BOOL: return add(cell.value<arrow::BooleanArray>() ? "true" : "false");
      case Type::INT8: return number(cell.value<arrow::Int8Array>());
      case Type::INT16: return number(cell.value<arrow::Int16Array>());
      case Type::INT32: return number(cell.value<arrow::Int32Array>());
      case Type::INT64: return number(cell.value<arrow::Int64Array>());
      case Type::UINT8: return number(cell.value<arrow::UInt8Array>());
      case Type::UINT16: return number(cell.value<arrow::UInt16Array>());
      case Type::UINT32: return number(cell.value<arrow::UInt32Array>());
      case Type::UINT64: return number(cell.value<arrow::UInt64Array>());
      case Type::HALF_FLOAT:
        return real(arrow::util::Float16::FromBits(cell.value<arrow::HalfFloatArray>()).ToFloat());
      case Type::FLOAT: return real(cell.value<arrow::FloatArray>());
      case Type::DOUBLE: return real(cell.value<arrow::DoubleArray>());
      case Type::BINARY: return bytes(cell.value<arrow::BinaryArray>());
      case Type::LARGE_BINARY: return bytes(cell.value<arrow::LargeBinaryArray>());
      case Type::BINARY_VIEW: return bytes(cell.value<arrow::BinaryViewArray>());
      case Type::FIXED_SIZE_BINARY: return bytes(cell.value<arrow::FixedSizeBinaryArray>());
      default: return other(cell);
    }
  }

  void add(std::string_view text) { json_ += text; }

  void separate(char opening) {
    if (json_.back() != opening) json_ += ',';
  }

  void list(const Items& items) {
    json_ += '[';
    for (int64_t at = items.begin; at < items.end; ++at) {
      separate('[');
      value({*items.values, at});
    }
    json_ += ']';
  }

  void map(const Cell& cell) {
    const auto [entries, begin, end] = items_of<arrow::MapArray>(cell);
    const auto& pairs = as<arrow::StructArray>(*entries);
    json_ += '{';
    for (int64_t at = begin; at < end; ++at) {
      separate('{');
      std::string key;
      JsonWriter(key).value({*pairs.field(0), at});
      key.starts_with('"') ? add(key) : append_json_string(key, json_);
      json_ += ':';
      value({*pairs.field(1), at});
    }
    json_ += '}';
  }

  void extension(const arrow::ExtensionArray& array, int64_t at) {
    const Cell stored(*array.storage(), at);
    const std::optional<std::string_view> text = string_in(stored);
    text&& array.extension_type()->extension_name() == "arrow.json" ? add(*text) : value(stored);
  }

  template <class Number>
  void number(Number given) {
    std::array<char, 32> digits{};
    json_.append(digits.begin(), std::to_chars(digits.begin(), digits.end(), given).ptr);
  }

  template <class Real>
  void real(Real given) {
    if (!std::isfinite(given)) return add("null");
    const size_t start = json_.size();
    number(given);
    if (json_.find_first_of(".e", start) == json_.npos) add(".0");
  }

  /// Some writers of Parquet do not mark their text as such.
  void bytes(std::string_view given) {
    if (arrow::util::ValidateUTF8(given)) return append_json_string(given, json_);
    add(R"({"binary_bytes":)" + std::to_string(given.size()) + '}');
  }

  /// Decimals, dates and times, in Arrow's spelling.
  void other(const Cell& cell) {
    const auto scalar = cell.array->GetScalar(cell.at);
    if (!scalar.ok()) return add("null");
    const std::string text = scalar.ValueUnsafe()->ToString();
    arrow::is_decimal(cell.type()) ? add(text) : append_json_string(text, json_);
  }

  std::string& json_;
};

class BatchRows final : public ArrowRows {
 public:
  explicit BatchRows(std::shared_ptr<arrow::RecordBatch> batch)
      : batch_(std::move(batch)), columns_(batch_->columns()) {}

  int64_t size() const override { return batch_->num_rows(); }

  void append_json(int64_t row, std::string& json) const override {
    JsonWriter(json).object(batch_->schema()->fields(), columns_, row);
  }

  bool add_strings(int64_t row, std::string_view key,
                   std::vector<std::string_view>& strings) const override {
    const int column = batch_->schema()->GetFieldIndex(std::string(key));
    if (column < 0) return false;
    const Cell cell(*columns_[column], row);
    if (cell.is_null()) return true;
    const Items items = list_in(cell).value_or(Items{cell.array, cell.at, cell.at + 1});
    const size_t before = strings.size();
    for (int64_t at = items.begin; at < items.end; ++at) {
      const Cell item(*items.values, at);
      const std::optional<std::string_view> text = item.is_null() ? std::nullopt : string_in(item);
      if (!text) {
        strings.resize(before);
        return false;
      }
      strings.push_back(*text);
    }
    return true;
  }

 private:
  std::shared_ptr<arrow::RecordBatch> batch_;
  arrow::ArrayVector columns_;
};

}  // namespace

std::unique_ptr<ArrowRows> rows_of_batch(std::shared_ptr<arrow::RecordBatch> batch) {
  arrow::util::InitializeUTF8();
  return std::make_unique<BatchRows>(std::move(batch));
}

}  // namespace bevatron
