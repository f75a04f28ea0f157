// Checks what gpumem.h promises about signals. It opens libgpumem.so by dlopen, and is
// run both with and without being linked to it.
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

#define BIT(signal) (1ULL << ((signal)-1))
// Go needs the first line's signals, and nobody can block the second's: 32 and 33 are glibc's.
static const unsigned long long unblocked =
    BIT(SIGURG) | BIT(SIGSEGV) | BIT(SIGBUS) | BIT(SIGFPE) | BIT(SIGILL) | BIT(SIGTRAP) | BIT(SIGSTKFLT) |
    BIT(SIGKILL) | BIT(SIGSTOP) | BIT(32) | BIT(33);

// Snapshots make garbage, so that Go collects it and starts more threads.
static void work(int rounds) {
  for (int i = 0; i < rounds; i++) {
    void *p;
    const gpumem_snapshot *snapshot;
    OK(alloc((gpumem_stream){0}, 1 + i * 100003 % (64 << 20), 0, 0, &p));
    OK(snapshot(0, NULL, &snapshot));
    api->release(snapshot);
    api->free_quickly(p);
    if (i % 50 == 0) OK(trim(0, NULL, 0));
  }
}

static void *caller(void *unused) {
  work(100);
  sigset_t mask;
  pthread_sigmask(SIG_SETMASK, NULL, &mask);
  CHECK(sigismember(&mask, SIGCHLD) && !sigismember(&mask, SIGURG) && !sigismember(&mask, SIGSEGV));
  return unused;
}

static int every_thread_blocks_all(void) {
  DIR *tasks = opendir("/proc/self/task");
  int threads = 0, blocking = 0;
  for (struct dirent *task; (task = readdir(tasks));) {
    char text[300];
    snprintf(text, sizeof text, "/proc/self/task/%s/status", task->d_name);
    FILE *status = fopen(text, "r");
    if (!status) continue;
    for (unsigned long long mask; fgets(text, sizeof text, status);) {
      if (sscanf(text, "SigBlk: %llx", &mask) != 1) continue;
      blocking += ~(mask | unblocked) == 0;
      threads++;
    }
    fclose(status);
  }
  closedir(tasks);
  return threads > 2 && blocking == threads;
}

// The signals are pending while threads start and make their first calls, and must stay so.
static void blocked_signals_wait(void) {
  const int sent[] = {SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGALRM, SIGCHLD, SIGPROF, SIGPIPE, SIGRTMIN, SIGRTMAX, 0};
  sigset_t set;
  sigfillset(&set);
  pthread_sigmask(SIG_SETMASK, &set, NULL);
  signal(SIGPROF, _exit); // gpumem.h asks for a handler, which must not run
  for (const int *s = sent; *s; s++) kill(getpid(), *s);
  OK(open(&(gpumem_config){.simulated_devices = 1}));
  OK(set_history(200));
  pthread_t threads[8];
  for (int i = 0; i < 8; i++) CHECK(!pthread_create(&threads[i], NULL, caller, NULL));
  for (int i = 0; i < 8; i++) pthread_join(threads[i], NULL);
  // A thread that is just starting or ending shows another mask for a moment.
  for (int tries = 0; !every_thread_blocks_all(); usleep(10000)) CHECK(++tries < 500);
  for (const int *s = sent; *s; s++) {
    sigemptyset(&set);
    sigaddset(&set, *s);
    CHECK(sigtimedwait(&set, NULL, &(struct timespec){0}) == *s);
  }
}

static void *one_call(void *unused) {
  OK(reset_peaks(0));
  return unused;
}

static void signals_meet_first_calls(void) {
  sigset_t set;
  sigemptyset(&set);
  sigaddset(&set, SIGRTMIN);
  for (int i = 0; i < 50; i++) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, one_call, NULL));
    do CHECK(!kill(getpid(), SIGRTMIN) && sigtimedwait(&set, NULL, &(struct timespec){0}) == SIGRTMIN);
    while (pthread_tryjoin_np(thread, NULL));
  }
}

static volatile sig_atomic_t ticks;

static void deep_handler(int number) {
  volatile char frame[200 << 10];
  for (size_t i = 0; i < sizeof frame; i += 64) frame[i] = number;
  ticks++;
}

// A new thread takes the timer's signals, so that they meet its first call too.
static void *interrupted(void *unused) {
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, NULL);
  for (int until = ticks + 100; ticks < until;) work(10);
  return unused;
}

static void handler_without_its_own_stack(void) {
  sigaction(SIGALRM, &(struct sigaction){.sa_handler = deep_handler, .sa_flags = SA_RESTART}, NULL);
  setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL);
  for (int i = 0; i < 4; i++) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, interrupted, NULL) && !pthread_join(thread, NULL));
  }
}

int main(void) {
  void *library = dlopen("libgpumem.so", RTLD_NOW);
  CHECK(library != NULL);
  const gpumem_api *(*get_api)(uint32_t);
  *(void **)&get_api = dlsym(library, "gpumem_get_api");
  api = get_api(GPUMEM_VERSION);
  sigset_t mask;
  pthread_sigmask(SIG_SETMASK, NULL, &mask);
  CHECK(!sigismember(&mask, SIGTERM)); // loading has left this thread's mask alone

  blocked_signals_wait();
  signals_meet_first_calls();
  handler_without_its_own_stack();
  OK(close());

  int status;
  if (fork() == 0) { // a signal that is not blocked still has its default action
    pthread_sigmask(SIG_SETMASK, &mask, NULL);
    _exit(raise(SIGRTMIN));
  }
  CHECK(wait(&status) > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGRTMIN);
  return 0;
}
