// The stand-in's state, and the record of one call into it.
#pragma once

#include <cuda.h>

#include <deque>
#include <mutex>
#include <string>
#include <vector>

#include "cubin.h"

namespace standin {

// A GPU is also its own primary context.
struct Gpu {
  int major, minor, sm_count, shared_optin;
  bool retained;
};

struct Module {
  Gpu* gpu;
  Cubin cubin;
};

struct Function {
  Gpu* gpu;
  std::string name;
  Entry entry;
  int dynamic_shared;
};

struct Failure {
  CUresult status;
  int calls_before;
};

struct State {
  std::mutex lock;
  int version = 0;
  bool initialised = false, capturing = false;
  Gpu gpus[2] = {};
  // A handle is an element's address, which a deque never changes.
  std::deque<Module> modules;
  std::deque<Function> functions;
  std::deque<Gpu*> streams;
  uint64_t tensor_maps = 0;
  std::map<std::string, Failure> failures;
  void (*observer)(const char* json) = nullptr;
};

inline State state;
inline thread_local std::vector<Gpu*> context_stack;
inline thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

inline Gpu* current() { return context_stack.empty() ? nullptr : context_stack.back(); }

template <class T>
T* find(std::deque<T>& all, const void* handle) {
  for (T& each : all)
    if (&each == handle) return &each;
  return nullptr;
}

// Holds the lock for one call, and then reports the call to the observer as JSON.
class Call {
 public:
  explicit Call(const char* name) : held_(state.lock), observer_(state.observer) {
    if (observer_) {
      text("name", name);
      number("context", current() ? current() - state.gpus : -1);
    }
    if (state.failures.empty()) return;
    auto planted = state.failures.find(name);
    if (planted != state.failures.end() && planted->second.calls_before-- == 0)
      refuse(planted->second.status, "planted");
  }

  ~Call() {
    held_.unlock();
    number("status", status_);
    if (observer_) observer_(("{" + json_.substr(1) + "}").c_str());
  }

  CUresult status() const { return status_; }

  CUresult refuse(CUresult status, const char* rule) {
    text("broken", rule);
    return status_ = status;
  }

  void number(const char* key, int64_t value) {
    if (observer_) field(key, std::to_string(value));
  }

  void text(const char* key, const char* value) {
    if (observer_) field(key, '"' + std::string(value) + '"');
  }

  template <class T>
  void list(const char* key, const T* values, int count) {
    if (!observer_) return;
    std::string items;
    for (int i = 0; i < count; ++i) items += (i ? "," : "") + std::to_string(values[i]);
    field(key, "[" + items + "]");
  }

 private:
  void field(const std::string& key, const std::string& value) {
    json_ += ",\"" + key + "\":" + value;
  }

  std::unique_lock<std::mutex> held_;
  void (*observer_)(const char*);
  std::string json_;
  CUresult status_ = CUDA_SUCCESS;
};

}  // namespace standin

#define REQUIRE(rule, error) \
  if (!(rule)) return call.refuse(CUDA_ERROR_##error, #rule)
#define BEGIN_UNINITIALISED(name) \
  standin::Call call(name);       \
  if (call.status()) return call.status()
#define BEGIN(name)          \
  BEGIN_UNINITIALISED(name); \
  REQUIRE(state.initialised, NOT_INITIALIZED)
#define BEGIN_IN_CONTEXT(name) \
  BEGIN(name);                 \
  REQUIRE(current(), INVALID_CONTEXT)
