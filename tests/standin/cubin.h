// Reads from a real cubin what the driver would: its architecture and each entry's limits.
#pragma once

#include <elf.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <optional>
#include <string>

namespace standin {

struct Entry {
  int params_bytes = 0, max_threads = 1024, static_shared = 0;
};

struct Cubin {
  int sm;
  std::map<std::string, Entry> entries;
};

template <class T>
T read(const char* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

// An entry's .nv.info section is a run of (format, attribute, 16-bit value). In one format the
// value is the size of a payload that follows.
inline void read_info(const char* at, const char* end, Entry& entry) {
  constexpr char kHasPayload = 4, kMaxThreads = 0x05, kParameter = 0x17;
  while (at < end) {
    const char *header = at, *payload = at + 4;
    at = payload + (header[0] == kHasPayload ? read<uint16_t>(header + 2) : 0);
    if (header[1] == kMaxThreads) entry.max_threads = read<uint32_t>(payload);
    if (header[1] == kParameter) entry.params_bytes += read<uint32_t>(payload + 8) >> 18;
  }
}

inline std::optional<Cubin> read_cubin(const char* image) {
  if (std::strncmp(image, ELFMAG, SELFMAG) != 0) return {};
  auto header = read<Elf64_Ehdr>(image);
  if (header.e_machine != EM_CUDA) return {};
  auto section = [&](int i) {
    return read<Elf64_Shdr>(image + header.e_shoff + i * header.e_shentsize);
  };
  Cubin cubin{int(header.e_flags >> (header.e_ident[EI_ABIVERSION] >= 8 ? 8 : 0) & 0xff), {}};
  const std::string info = ".nv.info.", shared = ".nv.shared.";
  for (int i = 0; i < header.e_shnum; ++i) {
    Elf64_Shdr at = section(i);
    std::string name = image + section(header.e_shstrndx).sh_offset + at.sh_name;
    if (name.rfind(info, 0) == 0) {
      const char* start = image + at.sh_offset;
      read_info(start, start + at.sh_size, cubin.entries[name.substr(info.size())]);
    } else if (name.rfind(shared, 0) == 0) {
      // From sm_90 on, the section also counts the KiB that the system reserves.
      int reserved = cubin.sm >= 90 && at.sh_size >= 1024 ? 1024 : 0;
      cubin.entries[name.substr(shared.size())].static_shared = at.sh_size - reserved;
    }
  }
  return cubin;
}

}  // namespace standin
