// A second reader of fbmodel files, written from docs/format.md.
//
//   flatc --cpp --scoped-enums schema/fbmodel.fbs
//   c++ -std=c++17 -O2 -I. -I<flatbuffers and xxhash headers> read_tensor.cpp -o read_tensor
//   ./read_tensor model.fbm [NAME [COUNT]]
//
// Checks the header, both index checksums and FlatBuffers' own verifier. Given a name, it finds that tensor
// through the hash index, checks it, and prints its dtype, its shape and its first values, or as many
// as COUNT asks for. The values of an interleaved tensor come in C order, like any other's. A tensor that an
// overlay borrows is found in its base. One of another format must be a single file with its header unchanged,
// since this reader parses no other format.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <iomanip>
#include <iostream>
#include <optional>
#include <string_view>
#include <tuple>
#include <vector>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "fbmodel_generated.h"

namespace {

struct Header {
  uint32_t root_offset;
  char magic[4];
  uint32_t header_size, version;
  uint64_t required_features, index_size, file_size, catalog_size, bodies_checksum, reserved, checksum;
};
static_assert(sizeof(Header) == 72 && FLATBUFFERS_LITTLEENDIAN);

constexpr uint64_t kShownValues = 8, kBlocked = 0x1, kBase = 0x2, kForeign = 0x4, kMostLanes = 64;

void require(bool condition, const char* problem) {
  if (condition) return;
  std::cerr << problem << "\n";
  std::exit(1);
}

template <typename Vector>
uint64_t size_of(const Vector* vector) {
  return vector ? vector->size() : 0;
}

template <typename Vector>
auto at(const Vector* vector, uint64_t position) {
  require(position < size_of(vector), "an id is out of range");
  return vector->Get(position);
}

const fbmodel::Index& checked_index(const uint8_t* file, uint64_t size) {
  const Header& header = *reinterpret_cast<const Header*>(file);
  require(std::memcmp(header.magic, "FBM1", 4) == 0, "not an fbmodel file");
  require(header.version == 1 && (header.required_features & ~(kBlocked | kBase | kForeign)) == 0,
          "needs a newer reader");
  require(sizeof(Header) <= header.catalog_size && header.catalog_size <= header.index_size &&
              header.index_size <= header.file_size && header.index_size < FLATBUFFERS_MAX_BUFFER_SIZE,
          "the header's sizes contradict each other");
  require(header.file_size <= size, "truncated");

  XXH3_state_t state;
  XXH3_64bits_reset(&state);
  XXH3_64bits_update(&state, file, offsetof(Header, checksum));
  XXH3_64bits_update(&state, file + sizeof(Header), header.catalog_size - sizeof(Header));
  require(XXH3_64bits_digest(&state) == header.checksum, "the catalog is damaged");
  require(XXH3_64bits(file + header.catalog_size, header.index_size - header.catalog_size) ==
              header.bodies_checksum,
          "the bodies are damaged");

  flatbuffers::Verifier verifier(file, header.index_size);
  require(fbmodel::VerifyIndexBuffer(verifier), "the index is not a valid FlatBuffer");
  const fbmodel::Index& index = *fbmodel::GetIndex(file);
  require((size_of(index.blockings()) != 0) == ((header.required_features & kBlocked) != 0),
          "the interleaved tensors do not match the feature bits");
  require((size_of(index.borrowed()) != 0) == ((header.required_features & kBase) != 0),
          "the borrowed tensors do not match the feature bits");
  require((size_of(index.borrowed_names()) != 0) == ((header.required_features & kForeign) != 0),
          "the kind of its base does not match the feature bits");
  return index;
}

struct Mapping {
  const uint8_t* bytes;
  uint64_t size;
};

struct File {
  std::filesystem::path path;
  const uint8_t* bytes;
  const fbmodel::Index& index;
};

Mapping map_file(const std::filesystem::path& path) {
  int descriptor = open(path.c_str(), O_RDONLY);
  struct stat status;
  require(descriptor >= 0 && fstat(descriptor, &status) == 0, "cannot open the file, or its base");
  require(status.st_size > 0, "truncated");
  void* mapping = mmap(nullptr, status.st_size, PROT_READ, MAP_SHARED, descriptor, 0);
  require(mapping != MAP_FAILED, "cannot map the file");
  return {static_cast<const uint8_t*>(mapping), static_cast<uint64_t>(status.st_size)};
}

File open_file(const std::filesystem::path& path) {
  const auto [bytes, size] = map_file(path);
  require(size >= sizeof(Header), "truncated");
  return {path, bytes, checked_index(bytes, size)};
}

std::string_view string_at(const fbmodel::Index& index, uint64_t id) {
  uint32_t start = at(index.string_offsets(), id), end = at(index.string_offsets(), id + 1);
  require(start < end && end <= size_of(index.strings()), "a string lies outside its pool");
  return {reinterpret_cast<const char*>(index.strings()->data()) + start, end - start - 1};
}

std::optional<uint32_t> find_tensor(const fbmodel::Index& index, std::string_view name) {
  const auto* hashes = index.name_hashes();
  if (!hashes) return std::nullopt;
  auto wanted = static_cast<uint32_t>(XXH3_64bits(name.data(), name.size()));
  const uint32_t* begin = hashes->data();
  auto [first, last] = std::equal_range(begin, begin + hashes->size(), wanted);
  for (const uint32_t* hash = first; hash != last; ++hash) {
    const fbmodel::Name* entry = at(index.names(), at(index.name_order(), hash - begin));
    if (string_at(index, entry->name()) == name) return entry->tensor();
  }
  return std::nullopt;
}

const fbmodel::Blocking* find_blocking(const fbmodel::Index& index, uint32_t id) {
  for (uint64_t position = 0; position < size_of(index.blockings()); ++position) {
    if (at(index.blockings(), position)->tensor() == id) return at(index.blockings(), position);
  }
  return nullptr;
}

bool is_borrowed(const fbmodel::Index& index, uint32_t id) {
  for (uint64_t position = 0; position < size_of(index.borrowed()); ++position) {
    if (at(index.borrowed(), position)->tensor() == id) return true;
  }
  return false;
}

bool has_base(const fbmodel::Index& index, fbmodel::BaseKind kind) {
  return size_of(index.bases()) == 1 && at(index.bases(), 0)->kind() == kind;
}

std::filesystem::path base_path(const File& overlay) {
  const std::filesystem::path path = string_at(overlay.index, at(overlay.index.bases(), 0)->path());
  require(path.is_relative() && std::find(path.begin(), path.end(), "..") == path.end() &&
              path.native().find('\0') == std::string::npos,
          "the base lies outside the overlay's folder");
  return overlay.path.parent_path() / path;
}

auto content_of(const fbmodel::Index& index, uint32_t id) {
  const fbmodel::Tensor& tensor = *at(index.tensors(), id);
  std::vector<int64_t> shape;
  for (uint64_t axis = 0; axis < tensor.rank(); ++axis) {
    shape.push_back(at(index.dims(), tensor.dims_start() + axis));
  }
  const fbmodel::Blocking* found = find_blocking(index, id);
  const fbmodel::Blocking blocking = found ? *found : fbmodel::Blocking();
  return std::tuple(tensor.checksum(), tensor.size(), tensor.dtype(), shape, blocking.output_block(),
                    blocking.input_block(), blocking.output_axis());
}

// The n-th borrowed tensor with some content is the base's n-th with that content.
uint32_t find_in_base(const fbmodel::Index& overlay, uint32_t id, const fbmodel::Index& base) {
  const auto wanted = content_of(overlay, id);
  auto matches = [&](const fbmodel::Index& index, uint32_t other) {
    return at(index.tensors(), other)->checksum() == std::get<0>(wanted) && content_of(index, other) == wanted;
  };
  uint64_t earlier = 0;
  for (const fbmodel::Borrowed* borrowed : *overlay.borrowed()) {
    earlier += borrowed->tensor() < id && matches(overlay, borrowed->tensor());
  }
  uint32_t other = 0;
  while (other < size_of(base.tensors()) && !(matches(base, other) && earlier-- == 0)) ++other;
  require(other < size_of(base.tensors()), "the base does not have the tensor");
  return other;
}

uint64_t times(uint64_t first, uint64_t second) {
  require(second != 0 && first <= UINT64_MAX / second, "the tensor does not fit its lanes");
  return first * second;
}

void print_interleaved(const uint8_t* data, const fbmodel::Index& index, const fbmodel::Tensor& tensor,
                       const fbmodel::Blocking& blocking, uint64_t count) {
  const uint64_t bo = blocking.output_block(), bi = blocking.input_block(), axis = blocking.output_axis();
  require(1 <= bo && bo <= kMostLanes && 1 <= bi && bi <= kMostLanes && axis <= 1 &&
              tensor.dtype() == fbmodel::DType::FLOAT32 && tensor.rank() >= 2,
          "the tensor cannot have these lanes");
  auto dim = [&](uint64_t position) -> uint64_t {
    int64_t size = at(index.dims(), tensor.dims_start() + position);
    require(size >= 1, "the tensor cannot have these lanes");
    return size;
  };
  uint64_t rest = 1;
  for (uint64_t position = 2; position < tensor.rank(); ++position) rest = times(rest, dim(position));
  const uint64_t output_tiles = (dim(axis) + bo - 1) / bo, input_tiles = (dim(1 - axis) + bi - 1) / bi;
  require(times(times(times(output_tiles, input_tiles), rest), 4 * bi * bo) == tensor.size(),
          "the tensor does not fit its lanes");

  for (uint64_t element = 0; element < std::min(dim(0) * dim(1) * rest, count); ++element) {
    const uint64_t r = element % rest, leading[2] = {element / rest / dim(1), element / rest % dim(1)};
    const uint64_t o = leading[axis], i = leading[1 - axis];
    const uint64_t position = (((o / bo * input_tiles + i / bi) * rest + r) * bi + i % bi) * bo + o % bo;
    float value;
    std::memcpy(&value, data + 4 * position, 4);
    std::cout << value << " ";
  }
}

template <typename T>
void print_values(const uint8_t* data, uint64_t size, uint64_t count) {
  for (uint64_t position = 0; position < std::min(size / sizeof(T), count); ++position) {
    T value;
    std::memcpy(&value, data + position * sizeof(T), sizeof(T));
    std::cout << +value << " ";
  }
}

const uint8_t* between(const uint8_t* file, uint64_t start, uint64_t end, const fbmodel::Tensor& tensor) {
  require(start <= tensor.offset() && tensor.offset() <= end && tensor.size() <= end - tensor.offset(),
          "the tensor lies outside the data section");
  return file + tensor.offset();
}

const uint8_t* data_of(const File& file, uint32_t id) {
  const fbmodel::Tensor& tensor = *at(file.index.tensors(), id);
  if (!is_borrowed(file.index, id)) {
    const Header& header = *reinterpret_cast<const Header*>(file.bytes);
    return between(file.bytes, header.index_size, header.file_size, tensor);
  }
  if (has_base(file.index, fbmodel::BaseKind::FOREIGN)) {
    require(size_of(file.index.base_headers()) == 1, "the base is in several files of another format");
    const fbmodel::BaseHeader& header = *at(file.index.base_headers(), 0);
    const auto [bytes, size] = map_file(base_path(file));
    require(header.size() <= size && XXH3_64bits(bytes, header.size()) == header.checksum(),
            "the header of the base has changed");
    return between(bytes, header.size(), size, tensor);
  }
  require(has_base(file.index, fbmodel::BaseKind::MODEL), "borrows from other files than one model");
  const File base = open_file(base_path(file));
  require(!has_base(base.index, fbmodel::BaseKind::MODEL), "the base is an overlay on another model");
  return data_of(base, find_in_base(file.index, id, base.index));
}

void print_tensor(const File& file, uint32_t id, uint64_t count) {
  const fbmodel::Index& index = file.index;
  const fbmodel::Tensor& tensor = *at(index.tensors(), id);
  const uint8_t* data = data_of(file, id);
  require(XXH3_64bits(data, tensor.size()) == tensor.checksum(), "the tensor is damaged");

  std::cout << fbmodel::EnumNameDType(tensor.dtype()) << "\n";
  for (uint64_t axis = 0; axis < tensor.rank(); ++axis) {
    std::cout << at(index.dims(), tensor.dims_start() + axis) << " ";
  }
  std::cout << "\n" << std::setprecision(17);
  if (const fbmodel::Blocking* blocking = find_blocking(index, id)) {
    print_interleaved(data, index, tensor, *blocking, count);
    std::cout << "\n";
    return;
  }
  switch (tensor.dtype()) {
    case fbmodel::DType::FLOAT32: print_values<float>(data, tensor.size(), count); break;
    case fbmodel::DType::FLOAT64: print_values<double>(data, tensor.size(), count); break;
    case fbmodel::DType::INT8: print_values<int8_t>(data, tensor.size(), count); break;
    case fbmodel::DType::INT32: print_values<int32_t>(data, tensor.size(), count); break;
    case fbmodel::DType::INT64: print_values<int64_t>(data, tensor.size(), count); break;
    default: print_values<uint8_t>(data, tensor.size(), count);  // The stored bytes.
  }
  std::cout << "\n";
}

}  // namespace

int main(int argc, char** argv) {
  require(2 <= argc && argc <= 4, "usage: read_tensor FILE [NAME [COUNT]]");
  const File file = open_file(argv[1]);
  const fbmodel::Index& index = file.index;
  if (argc == 2) {
    std::cout << size_of(index.names()) << " named tensors\n";
    return 0;
  }
  std::optional<uint32_t> tensor = find_tensor(index, argv[2]);
  require(tensor.has_value(), "no tensor has that name");
  const uint64_t count = argc == 4 ? std::strtoull(argv[3], nullptr, 10) : kShownValues;
  print_tensor(file, *tensor, count);
}
