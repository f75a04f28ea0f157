//go:build linux

// Keeps Go's runtime from taking signals that are meant for the host program. gpumem.h states what the program
// can rely on. The linker's --wrap option redirects this library's calls of pthread_create and crosscall2 to
// this file. A Go program that uses package capi links none of this.
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>

#include "_cgo_export.h"

#define HIDDEN __attribute__((visibility("hidden")))

// A thread is JOINING while Go's runtime sets it up. With the initial-exec model, reading the state is a single
// load.
static __thread enum { NEW, JOINING, JOINED } state __attribute__((tls_model("initial-exec")));

// When Go sets up a thread, it unblocks SIGCHLD, SIGPROF and SIGRTMIN, and offers no hook to undo that. But it
// also unblocks SIGURG, its signal for preemption, so we use SIGURG as the hook.
//
// join leaves a SIGURG pending on the thread. Linux delivers a thread's own signals before those sent to the
// process, so on_sigurg runs as soon as Go unblocks the signals. on_sigurg then adds the other three to the
// mask that is restored when the handler returns.
static struct sigaction go_action;

static void on_sigurg(int number, siginfo_t *info, void *context) {
  if (state != JOINING) return go_action.sa_sigaction(number, info, context);
  state = JOINED;
  sigset_t *mask = &((ucontext_t *)context)->uc_sigmask;
  sigaddset(mask, SIGCHLD);
  sigaddset(mask, SIGPROF);
  sigaddset(mask, SIGRTMIN);
}

// A stand-in handler for SIGRTMIN, which carries out the default action. The three signals are still unblocked
// for a microsecond, and if a SIGRTMIN with no handler were sent then, Linux would end the process at once.
// With a handler, the signal stays pending until a thread really takes it. SIGPROF gets no stand-in, since some
// profilers refuse to start if it has a handler.
static void default_action(int number) { raise(number); }

static void install(void) {
  sigaction(SIGURG, NULL, &go_action);
  struct sigaction action = go_action;
  action.sa_sigaction = on_sigurg;
  sigaction(SIGURG, &action, NULL);
  if (sigaction(SIGRTMIN, NULL, &action) == 0 && action.sa_handler == SIG_DFL)
    sigaction(SIGRTMIN, &(struct sigaction){.sa_handler = default_action, .sa_flags = SA_RESETHAND | SA_ONSTACK}, NULL);
}

// Leaves a SIGURG pending for on_sigurg. The thread must have all signals blocked, and must enter Go next.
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

// Starts one of Go's own threads with all signals blocked. The program may decide at any time to block a signal
// in its threads, and a thread of Go's must not then receive it.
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

// Lets Go set up one of the program's threads, at the thread's first call. The thread then gets its own signal
// mask back, except that the signals that Go needs stay unblocked: SIGURG and those of faults.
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
