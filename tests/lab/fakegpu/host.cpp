// The emulated host: its name, its GPUs, the settings and the log.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <sstream>
#include <thread>

#include "fakegpu.h"

namespace fakegpu {

std::string setting(const char* name, const char* otherwise) { return getenv(name) ?: otherwise; }
int device_count() { return std::stoi(setting("FAKEGPU_DEVICES", "4")); }
void nap(double seconds) { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); }

std::string host_name() {
  char name[64] = {};
  gethostname(name, sizeof name - 1);
  return name;
}

std::string uuid_of(int device) {
  char text[41];
  snprintf(text, sizeof text, "GPU-%08x-0000-0000-0000-%012zx", device, std::hash<std::string>()(host_name()) >> 16);
  return text;
}

void log(const std::string& text) {
  int file = open(setting("FAKEGPU_LOG").c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0644);
  if (file < 0) return;
  dprintf(file, "%s pid %d rank %s: %s\n", host_name().c_str(), getpid(), setting("RANK", "-").c_str(), text.c_str());
  close(file);
}

Words::Words(const std::string& text) {
  std::istringstream words(text);
  for (std::string word; words >> word;) {
    size_t equals = word.find('=');
    (*this)[word.substr(0, equals)] = equals == word.npos ? "" : word.substr(equals + 1);
  }
}

double Words::number(const char* name, double otherwise) const {
  return contains(name) ? std::stod(at(name)) : otherwise;
}

Words fault() {
  Words words(setting("FAKEGPU_FAULT"));
  if (words.contains("rank") && words["rank"] != setting("RANK")) words.clear();
  if (words.contains("unless") && getenv(words["unless"].c_str())) words.clear();
  if (words.contains("once")) {
    static bool first = mknod(words["once"].c_str(), S_IFREG | 0644, 0) == 0;
    if (!first) words.clear();
  }
  return words;
}

}  // namespace fakegpu
