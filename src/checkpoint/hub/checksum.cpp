#include "checkpoint/hub/checksum.h"

#include <fmt/format.h>
#include <openssl/evp.h>

#include <array>
#include <memory>

#include "base/mapped_file.h"
#include "checkpoint/hub/shared_library.h"

namespace bellows::hub {
namespace {

struct Crypto {
  SharedLibrary library{"libcrypto.so.3"};
  BELLOWS_IMPORT(EVP_MD_CTX_new);
  BELLOWS_IMPORT(EVP_MD_CTX_free);
  BELLOWS_IMPORT(EVP_sha1);
  BELLOWS_IMPORT(EVP_sha256);
  BELLOWS_IMPORT(EVP_DigestInit_ex);
  BELLOWS_IMPORT(EVP_DigestUpdate);
  BELLOWS_IMPORT(EVP_DigestFinal_ex);
};

}  // namespace

bool is_digest(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

bool has_checksum(const std::filesystem::path& file, std::string_view checksum) {
  static const Crypto kCrypto;
  const MappedFile mapping(file);
  const std::string_view contents = mapping.text();
  const bool git_blob = checksum.size() == kSha1Digits;
  const std::string preamble = git_blob ? fmt::format("blob {}", contents.size()) + '\0' : "";

  const std::unique_ptr<EVP_MD_CTX, decltype(kCrypto.EVP_MD_CTX_free)> context(kCrypto.EVP_MD_CTX_new(),
                                                                               kCrypto.EVP_MD_CTX_free);
  const EVP_MD* algorithm = git_blob ? kCrypto.EVP_sha1() : kCrypto.EVP_sha256();
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned length = 0;
  require(context && kCrypto.EVP_DigestInit_ex(context.get(), algorithm, nullptr) == 1 &&
              kCrypto.EVP_DigestUpdate(context.get(), preamble.data(), preamble.size()) == 1 &&
              kCrypto.EVP_DigestUpdate(context.get(), contents.data(), contents.size()) == 1 &&
              kCrypto.EVP_DigestFinal_ex(context.get(), digest.data(), &length) == 1,
          "OpenSSL could not compute the checksum of {}; check its configuration", file.string());
  std::string digits;
  for (unsigned i = 0; i < length; ++i) digits += fmt::format("{:02x}", digest[i]);
  return digits == checksum;
}

}  // namespace bellows::hub
