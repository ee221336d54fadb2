#include "data/io/indexed_dataset.h"

#include <gtest/gtest.h>

#include "data/datasets.h"
#include "support/files.h"
#include "support/messages.h"

namespace bevatron::test {
namespace {

template <class T>
std::string bytes_of(std::initializer_list<T> values) {
  return {reinterpret_cast<const char*>(values.begin()), values.size() * sizeof(T)};
}

/// The index of two documents of 3 and 2 tokens, spelled out.
std::string index_bytes(char dtype_code, int64_t id_bytes) {
  return std::string("MMIDIDX\0\0", 9) + bytes_of<int64_t>({1}) + dtype_code +
         bytes_of<int64_t>({2, 3}) + bytes_of<int32_t>({3, 2}) +
         bytes_of<int64_t>({0, 3 * id_bytes, 0, 1, 2});
}

std::string old_index_bytes() {
  return std::string("TNTIDX\0\0", 8) +
         bytes_of<int64_t>({1, 8, 2, 2, 2, 3, /* dimensions */ 0, 1, 2, /* offsets */ 0, 3, 5,
                            /* sizes */ 3, 2, /* documents */ 0, 1, 2});
}

class IndexedData : public ::testing::Test {
 protected:
  void write(std::string_view index, std::string_view ids) const {
    folder.write("set.idx", index);
    folder.write("set.bin", ids);
  }
  std::string fault(int64_t vocab_size = 0) const {
    return error_of([&] { verify_dataset(prefix, vocab_size); });
  }

  const TempFolder folder;
  const Path prefix = folder / "set";
  const std::vector<Ids> documents{{1, 2, 3}, {100, 5}};
  const std::string tokens = bytes_of<uint16_t>({1, 2, 3, 100, 5});
};

TEST_F(IndexedData, WritesMegatronsLayoutAndChoosesItsDtype) {
  write_dataset(prefix, documents, 65499);
  EXPECT_EQ(contents_of(folder / "set.idx"), index_bytes(8, 2));
  EXPECT_EQ(contents_of(folder / "set.bin"), tokens);
  write_dataset(prefix, documents, 65500);
  EXPECT_EQ(contents_of(folder / "set.idx"), index_bytes(4, 4));
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 2);
}

TEST_F(IndexedData, ReadsEveryIntegerDtypeAndTheOldForm) {
  const std::vector<std::pair<std::string, std::string>> files{
      {index_bytes(1, 1), bytes_of<uint8_t>({1, 2, 3, 100, 5})},
      {index_bytes(2, 1), bytes_of<int8_t>({1, 2, 3, 100, 5})},
      {index_bytes(3, 2), tokens},
      {index_bytes(4, 4), bytes_of<int32_t>({1, 2, 3, 100, 5})},
      {index_bytes(5, 8), bytes_of<int64_t>({1, 2, 3, 100, 5})},
      {index_bytes(8, 2), tokens},
      {old_index_bytes(), tokens}};
  for (const auto& [index, ids] : files) {
    write(index, ids);
    EXPECT_EQ(read_dataset(prefix), documents);
    const DatasetSummary summary = verify_dataset(prefix);
    EXPECT_EQ(summary.documents, 2);
    EXPECT_EQ(summary.tokens, 5);
    EXPECT_EQ(summary.longest_sequence, 3);
    EXPECT_EQ(summary.largest_id, 100);
  }
}

TEST_F(IndexedData, RewritesMegatronsFilesByteForByte) {
  SKIP_WITHOUT_SHARED();
  for (const std::string name : {"a_u16", "b_i32", "c_u16", "d_lines_u16"}) {
    const Path original = shared_path("reference/core/" + name);
    const IndexedDataset dataset(original);
    TokenizedDocuments all;
    for (const Ids& ids : read_dataset(original)) {
      all.ids.insert(all.ids.end(), ids.begin(), ids.end());
      all.sequence_lengths.push_back(static_cast<int32_t>(ids.size()));
    }
    for (int64_t document = 1; document <= dataset.index().document_count(); ++document) {
      all.document_ends.push_back(dataset.index().document_start(document));
    }
    DatasetWriter writer(prefix, name == "b_i32" ? 70000 : 257, true);
    writer.append(all);
    writer.finish();
    writer.commit();
    for (const char* suffix : {".bin", ".idx"}) {
      EXPECT_TRUE(contents_of(prefix.string() + suffix) == contents_of(original.string() + suffix))
          << name << suffix;
    }
  }
  const DatasetSummary old = verify_dataset(shared_path("reference/core/e_legacy_i32"));
  EXPECT_EQ(old.format + " " + old.dtype, "TNTIDX int32");
  EXPECT_EQ(old.documents, 40);
  EXPECT_EQ(old.tokens, 5768);
  EXPECT_EQ(old.largest_id, 256);
}

TEST_F(IndexedData, AWrongPrefixGetsTheRightOne) {
  const Path real = write_dataset(folder / "set_text_document", documents);
  const auto message = [](const Path& path) { return error_of([&] { verify_dataset(path); }); };
  EXPECT_TRUE(mentions(message(prefix), {"set.idx", "did you mean " + real.string() + "?"}));
  EXPECT_TRUE(mentions(message(folder.path()), {"did you mean " + real.string() + "?"}));
  for (const char* suffix : {".bin", ".idx"}) {
    EXPECT_TRUE(mentions(message(real.string() + suffix), {"without the extension"}));
    EXPECT_EQ(find_dataset(real.string() + suffix), real);
  }
  EXPECT_TRUE(mentions(message(folder / "no/such"), {"no/such.idx", "preprocess"}));
  EXPECT_FALSE(find_dataset(prefix));
  std::filesystem::remove(real.string() + ".bin");
  EXPECT_TRUE(mentions(message(real), {"set_text_document.bin is missing"}));
}

TEST_F(IndexedData, EveryCutIsNamed) {
  for (const std::string& index : {index_bytes(8, 2), old_index_bytes()}) {
    for (size_t size = 0; size < index.size(); ++size) {
      write(index.substr(0, size), tokens);
      EXPECT_TRUE(mentions(fault(), {"set.idx", "cut short"})) << size;
    }
    for (size_t size = 0; size < tokens.size(); ++size) {
      write(index, tokens.substr(0, size));
      EXPECT_TRUE(mentions(fault(), {"set.bin", "cut short"})) << size;
    }
    write(index, tokens + tokens);
    EXPECT_TRUE(mentions(fault(), {"set.bin has 20 bytes", "do not belong together"}));
  }
}

TEST_F(IndexedData, EveryDamagedByteOfAnIndexIsFound) {
  const std::string index = index_bytes(8, 2);
  for (size_t at = 0; at < index.size(); ++at) {
    for (const int flipped : {0x10, 0xFF}) {
      std::string damaged = index;
      damaged[at] = static_cast<char>(damaged[at] ^ flipped);
      write(damaged, tokens);
      EXPECT_TRUE(mentions(fault(), {"set.idx"})) << at;
    }
  }
}

TEST_F(IndexedData, AnIdOutsideTheVocabularyIsLocated) {
  write(index_bytes(8, 2), tokens);
  EXPECT_EQ(verify_dataset(prefix, 101).largest_id, 100);
  EXPECT_TRUE(mentions(fault(100), {"set.bin", "id 100 at place 0 of sequence 1", "tokenizer",
                                    "--extra-vocab-size 0"}));
  write(index_bytes(3, 2), bytes_of<int16_t>({1, -2, 3, 4, 5}));
  EXPECT_TRUE(mentions(fault(), {"id -2 at place 1 of sequence 0"}));
  write(index_bytes(5, 8), bytes_of<int64_t>({1, 2, 3, 4, int64_t{1} << 32}));
  EXPECT_TRUE(mentions(fault(), {"id 4294967296"}));
  write(index_bytes(7, 4), bytes_of<float>({1, 2, 3, 4, 5}));
  EXPECT_TRUE(mentions(fault(), {"floating-point"}));
}

}  // namespace
}  // namespace bevatron::test
