// An import must fail at once if its exporter has gone, although the exporter's forked
// worker lives on. The program runs itself as the exporter, with how to go as the argument.
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

// Writes a share to standard output. The worker lives until standard input ends.
static void export(const char *ending) {
  void *p;
  gpumem_share share;
  OK(alloc((gpumem_stream){0}, 1, 0, 0, &p));
  OK(share(p, &share));
  if (fork() == 0) _exit(getchar() != EOF);
  OK(import_open(0, &share, &(void *){0})); // the fork has not disturbed the parent's socket
  int closes = !strcmp(ending, "close");
  if (closes) api->close();
  CHECK(write(1, &share, sizeof share) == sizeof share);
  if (closes) _exit(getchar() != EOF);
  raise(SIGKILL);
}

static void import(char *program, char *ending) {
  int in[2], out[2];
  CHECK(!pipe2(in, O_CLOEXEC) && !pipe2(out, O_CLOEXEC));
  pid_t exporter = fork();
  if (exporter == 0) {
    dup2(in[0], 0);
    dup2(out[1], 1);
    _exit(execl(program, program, ending, NULL));
  }
  gpumem_share share;
  CHECK(read(out[0], &share, sizeof share) == sizeof share && share.text[0] == '@');
  if (!strcmp(ending, "die")) CHECK(waitpid(exporter, NULL, 0) == exporter);
  CHECK(api->import_open(0, &share, &(void *){0}) != GPUMEM_OK);
  close(in[1]);
}

int main(int count, char **arguments) {
  alarm(20); // an import that gets no answer waits for a minute
  api = gpumem_get_api(GPUMEM_VERSION);
  OK(open(&(gpumem_config){.simulated_devices = 1}));
  if (count == 2) export(arguments[1]);
  import(arguments[0], "close");
  import(arguments[0], "die");
  return 0;
}
