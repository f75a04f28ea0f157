//go:build linux

// Keeps Go's runtime out of the way of the program's signals. gpumem.h states the result.
// The linker sends this library's calls of pthread_create and crosscall2 here. A Go program
// that uses package capi links none of this.
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>

#include "_cgo_export.h"

#define HIDDEN __attribute__((visibility("hidden")))

// A thread is JOINING while Go's runtime sets it up. The TLS model makes a read one load.
static __thread enum { NEW, JOINING, JOINED } state __attribute__((tls_model("initial-exec")));

// When Go sets up a thread, it unblocks SIGCHLD, SIGPROF and SIGRTMIN, and offers no hook
// to undo that. It also unblocks SIGURG, its signal for preemption. So join leaves a SIGURG
// pending. Linux delivers a thread's own signal before any of the process's, and this
// handler blocks the other three again, in the mask that its return restores.
static struct sigaction go_action;

static void on_sigurg(int number, siginfo_t *info, void *context) {
  if (state != JOINING) return go_action.sa_sigaction(number, info, context);
  state = JOINED;
  sigset_t *mask = &((ucontext_t *)context)->uc_sigmask;
  sigaddset(mask, SIGCHLD);
  sigaddset(mask, SIGPROF);
  sigaddset(mask, SIGRTMIN);
}

// The three are still unblocked for a microsecond, and Linux would end the process at once for
// a SIGRTMIN that has no handler. With this one it waits until a thread really takes the signal.
// SIGPROF gets none, since some profilers refuse to start if it has a handler.
static void default_action(int number) { raise(number); }

static void install(void) {
  sigaction(SIGURG, NULL, &go_action);
  struct sigaction action = go_action;
  action.sa_sigaction = on_sigurg;
  sigaction(SIGURG, &action, NULL);
  if (sigaction(SIGRTMIN, NULL, &action) == 0 && action.sa_handler == SIG_DFL)
    sigaction(SIGRTMIN, &(struct sigaction){.sa_handler = default_action, .sa_flags = SA_RESETHAND | SA_ONSTACK}, NULL);
}

// The thread must have all signals blocked, and enter Go next.
static void join(void) {
  state = JOINING;
  raise(SIGURG);
}

static sigset_t block_all(void) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  return before;
}

typedef struct {
  void *(*function)(void *), *argument;
} start;

static void *run_thread(void *boxed) {
  start s = *(start *)boxed;
  free(boxed);
  join();
  return s.function(s.argument);
}

// Go's own threads block all that they can, since the program may block a signal at any time.
int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);
HIDDEN int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*function)(void *), void *argument) {
  if (!go_action.sa_sigaction) install(); // Go installs its handlers just before it makes its first thread
  start *boxed = malloc(sizeof *boxed);
  if (!boxed) return EAGAIN;
  *boxed = (start){function, argument};
  sigset_t before = block_all();
  int error = __real_pthread_create(thread, attributes, run_thread, boxed);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (error) free(boxed);
  return error;
}

// Go sets up a thread of the program's at its first call. The thread then gets its
// own mask back, less the signals that Go needs: SIGURG and those of faults.
__attribute__((noinline)) static void first_call(void) {
  sigset_t before = block_all(), now;
  join();
  gpumemGrowStack();
  state = JOINED;
  now = block_all();
  sigandset(&now, &now, &before);
  pthread_sigmask(SIG_SETMASK, &now, NULL);
}

// Every call from C to Go passes through cgo's crosscall2.
void __real_crosscall2(void (*)(void *), void *, int, size_t);
HIDDEN void __wrap_crosscall2(void (*function)(void *), void *arguments, int size, size_t context) {
  if (__builtin_expect(state == NEW, 0)) first_call();
  __real_crosscall2(function, arguments, size, context);
}
