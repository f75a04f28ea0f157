// Declares tests and checks their results. main.cpp runs each test in a process of its own.
#pragma once

#include <c10/util/Exception.h>
#include <torch/headeronly/version.h>

#include <iostream>
#include <map>
#include <string>
#include <vector>

#define SINCE(minor) (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= (minor))

struct Test {
  void (*body)();
  bool started;
};

inline std::map<std::string, Test> tests;

#define DECLARE_TEST(name, started)                                            \
  void name();                                                                 \
  const bool name##_is_listed = tests.insert({#name, {name, started}}).second; \
  void name()

#define TEST(name) DECLARE_TEST(name, true)
// Such a test installs the backend and starts CUDA itself.
#define TEST_FROM_IMPORT(name) DECLARE_TEST(name, false)

[[noreturn]] inline void fail(const char* file, int line, const std::string& message) {
  std::cerr << file << ":" << line << ": " << message << "\n";
  _Exit(1);
}

#define FAIL(...) fail(__FILE__, __LINE__, c10::str(__VA_ARGS__))
#define EXPECT(...) ((__VA_ARGS__) ? void() : FAIL(#__VA_ARGS__))

const auto& printable(const auto& value) { return value; }

template <class Item>
std::string printable(const std::vector<Item>& items) {
  return "{" + c10::Join(", ", items) + "}";
}

#define EXPECT_THAT(left, relation, ...)                                                                             \
  do {                                                                                                               \
    auto got = (left);                                                                                               \
    decltype(got) want = __VA_ARGS__;                                                                                \
    if (!(got relation want)) FAIL(#left " is ", printable(got), ", but should be " #relation " ", printable(want)); \
  } while (false)

#define EXPECT_EQ(left, ...) EXPECT_THAT(left, ==, __VA_ARGS__)

#define EXPECT_HAS(text, part) \
  if (std::string whole = (text); whole.find(part) == whole.npos) FAIL("\"", whole, "\" lacks \"", part, "\"")

template <class Error>
std::string error_of(auto function) {
  try {
    function();
  } catch (const Error& error) {
    return error.what_without_backtrace();
  }
  return "no error";
}

#define EXPECT_ERROR(statement, part) EXPECT_HAS(error_of<c10::Error>([&] { statement; }), part)
#define EXPECT_OUT_OF_MEMORY(statement) EXPECT_HAS(error_of<c10::OutOfMemoryError>([&] { statement; }), "CUDA out of memory")

// Collects PyTorch's warnings. A test fails if it leaves any here.
inline struct Warnings : c10::WarningHandler {
  std::string text;
  void process(const c10::Warning& warning) override { text += warning.msg() + "\n"; }
  std::string take() { return std::exchange(text, ""); }
} warnings;
