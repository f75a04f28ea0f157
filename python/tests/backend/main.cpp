// With no argument, runs every test. The backend is installed once for a process, so each test gets its own.
#include <unistd.h>

#include "pytorch.h"

void run(Test test) {
  alarm(60);
  c10::WarningUtils::set_warning_handler(&warnings);
  caching::allocator = &native;
  if (test.started) start();
  test.body();

  // No test may race, warn without saying so, or leave memory that cannot be given back.
  if (const char* mistakes = simMistakes()) FAIL(mistakes);
  for (DeviceIndex device = 0; device < device_count; device++) on_device(device, synchronize);
  backend().emptyCache();
  if (const char* mistakes = simMistakes()) FAIL(mistakes);
  EXPECT_EQ(warnings.take(), "");
  EXPECT_EQ(simPhysicalBytes(), 0);
}

// gpumem logs the errors that it cannot return, so any output is a failure.
bool passes(const std::string& program, const std::string& name) {
  FILE* child = popen(c10::str("'", program, "' ", name, " 2>&1").c_str(), "r");
  std::string output;
  for (int c; (c = fgetc(child)) != EOF;) output += c;
  if (pclose(child) == 0 && output.empty()) return true;
  std::cout << "FAIL " << name << "\n" << output;
  return false;
}

int main(int argc, char** argv) {
  if (argc > 1) return run(tests.at(argv[1])), 0;
  size_t passed = std::ranges::count_if(tests, [&](auto& test) { return passes(argv[0], test.first); });
  std::cout << "PyTorch-" << TORCH_VERSION_MAJOR << "." << TORCH_VERSION_MINOR << ": " << passed << " passed, " << tests.size() - passed << " failed\n";
  return passed < tests.size();
}
