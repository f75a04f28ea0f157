/* The C interface of gpumem, a caching allocator for CUDA device memory. docs/c.md is the manual, with examples.
 *
 * All calls go through one table of functions, gpumem_api. A C program gets the table from gpumem_get_api in
 * libgpumem.so. A Go program that links gpumem gets it from capi.Interface.Table. Any function may be called from
 * any thread.
 *
 * Signals. libgpumem.so holds Go's runtime, which starts threads of its own. Those threads block every signal
 * except SIGURG and the fault signals (SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP and SIGSTKFLT). A thread's first
 * gpumem call permanently unblocks the same signals on that thread.
 * - A handler must not call gpumem, and must not leave a gpumem call by longjmp.
 * - A handler that interrupts a gpumem call runs on one of Go's stacks, and nothing detects an overflow. Without
 *   SA_ONSTACK, the handler may use 200 KiB. With SA_ONSTACK it has about 16 KiB, unless the thread called
 *   sigaltstack before its first gpumem call. Go adds SA_ONSTACK to every handler that exists when the library
 *   loads.
 * - A handler for a fault signal needs SA_ONSTACK, and should pass any fault that is not its own to the handler
 *   that it replaced.
 * - Go unblocks SIGCHLD, SIGPROF and SIGRTMIN on each thread that enters Go for the first time, and gpumem blocks
 *   them again a microsecond later. For that to work, leave the handler of SIGURG in place, and do not set
 *   GODEBUG=asyncpreemptoff=1.
 * - If you block and wait for SIGPROF or SIGCHLD, install a handler for it too. The handler never runs, but
 *   without it a signal that arrives in that microsecond can have its default action.
 *
 * In a Go program, the rules of package os/signal apply instead: every handler that C code installs needs
 * SA_ONSTACK. */
#ifndef GPUMEM_H
#define GPUMEM_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The version of the table. Later versions only add functions to its end, and add statuses and flags. */
#define GPUMEM_VERSION 2

/* Elastic buffers get and give back memory in units of this size. See elastic_alloc. */
#define GPUMEM_ELASTIC_UNIT (INT64_C(2) << 20)

/* After any status but GPUMEM_OK, last_error has a message. */
typedef enum gpumem_status {
  GPUMEM_OK = 0,
  GPUMEM_ERROR_OUT_OF_MEMORY = 1,
  GPUMEM_ERROR_INVALID = 2,         /* an argument is not valid */
  GPUMEM_ERROR_UNKNOWN_ADDRESS = 3, /* not the address of a live buffer */
  GPUMEM_ERROR_CLOSED = 4,          /* the interface, or the pool, is not open */
  GPUMEM_ERROR_CAPTURE = 5,         /* the call would break a capture, or a capture was not announced */
  GPUMEM_ERROR_BUSY = 6,            /* something that the call needs is still in use */
  GPUMEM_ERROR_UNSUPPORTED = 7,
  GPUMEM_ERROR_NO_DRIVER = 8,
  GPUMEM_ERROR_DRIVER = 9,  /* a CUDA call failed */
  GPUMEM_ERROR_FORKED = 10, /* the process is a forked child of the one that loaded gpumem */
  GPUMEM_ERROR_LEAKED = 11, /* close found buffers that were never freed */
  GPUMEM_ERROR_OTHER = 12,
  GPUMEM_ERROR_ASLEEP = 13,   /* call wake or pool_wake first */
  GPUMEM_ERROR_TRANSIENT = 14, /* a transient output has been overwritten, or a graph would use it */
  GPUMEM_ERROR_WOULD_SPILL = 15 /* only with GPUMEM_STREAM_ASK_BEFORE_SPILL */
} gpumem_status;

typedef struct gpumem_config {
  /* If not 0, gpumem runs on this many simulated devices, and does not load the CUDA driver. */
  int32_t simulated_devices;
  /* The memory of each simulated device. 0 means 141 GiB. */
  int64_t simulated_bytes;
} gpumem_config;

/* The flags of a gpumem_stream. Unless a stream is fleeting, call stream_retire before you destroy it. */
enum {
  /* You promise to call capture_begin before every capture of this stream, so an allocation need not ask the
   * driver whether the stream is capturing. The first call that names a stream decides whether the stream has this
   * flag. */
  GPUMEM_STREAM_ANNOUNCED = 1,
  /* The stream is fleeting: it may be destroyed without notice. So gpumem touches the stream only during calls
   * that name it, and those calls take a few microseconds. Memory freed on the stream reaches other streams only
   * after the next such call, a trim, a shortage of memory or synchronize. */
  GPUMEM_STREAM_FLEETING = 2,
  /* Other streams may work on this stream's buffers without a call of use, as happens under PyTorch and CuPy. The
   * stream itself still reuses a freed buffer at once, within the same pool. The memory goes anywhere else only
   * after all the work that the device and its peers had at the time of the free. Calling use on such a buffer
   * only delays its reuse: you must still order the other stream's first access after this stream's earlier work.
   *
   * Alone or with GPUMEM_STREAM_FLEETING, this flag also allows alloc during a capture that was not announced by
   * capture_begin. The graph keeps the memory allocated that way for as long as the graph lives.
   *
   * The first call that names a stream decides whether the stream has this flag. A later call that disagrees is
   * served as if the stream were fleeting. lend refuses a stream with this flag. Since version 2. */
  GPUMEM_STREAM_UNDECLARED_USES = 4,
  /* If alloc would have to spill to the host, it returns GPUMEM_ERROR_WOULD_SPILL instead, and counts no failure.
   * You can then free what you can spare, and call alloc_spilling. Unlike the other flags, this flag applies only
   * to the call that has it. Since version 2. */
  GPUMEM_STREAM_ASK_BEFORE_SPILL = 8
};

typedef struct gpumem_stream {
  /* A CUstream or cudaStream_t of the device's primary context. 0 is the legacy default stream. The per-thread
   * default stream needs GPUMEM_STREAM_UNDECLARED_USES, and always counts as fleeting. */
  uintptr_t handle;
  int32_t device;
  uint32_t flags;
} gpumem_stream;

/* The ids that gpumem gives out are never 0, and are never reused, even after close. */
typedef uint64_t gpumem_pool, gpumem_graph, gpumem_checkpoint;

/* A number of your own, or 0. The history keeps it with the event of the call that you passed it to. */
typedef uint64_t gpumem_tag;

typedef enum gpumem_pool_kind {
  /* An ordinary pool, for eager work: work that runs outside any graph. */
  GPUMEM_POOL_EAGER = 0,
  /* Memory from cuMemAlloc, which cudaIpcGetMemHandle needs. Each such allocation is a "plain segment". */
  GPUMEM_POOL_PLAIN = 1,
  /* For captures that you announce with capture_begin. The pool's later allocations on a stream reuse the blocks
   * that were freed on that stream, so you must order the launches of the pool's graphs. */
  GPUMEM_POOL_GRAPH = 2,
  /* An eager pool that pool_sleep accepts. */
  GPUMEM_POOL_SLEEPABLE = 3,
  /* A sleepable pool for data that seldom changes, such as weights. The pool keeps its host copy while it is
   * awake. So a later sleep copies only the buffers that are new, that have a new checksum, or that you passed to
   * pool_mark_changed. */
  GPUMEM_POOL_READ_ONLY = 4,
  /* For graph_record and lend. gpumem orders the launches, so the pool's graphs and its lent work can all share
   * the same temporary memory, which is called scratch. The pool can sleep. Fleeting streams and the streams of
   * other devices cannot use it. */
  GPUMEM_POOL_SCRATCH = 5
} gpumem_pool_kind;

/* A function of yours that allocates and queues work. graph_record and lend call it once, on the calling thread.
 * If the function fails, they free what it allocated from the pool, and return its status. The function must
 * return normally, not by an exception or longjmp. */
typedef gpumem_status (*gpumem_work)(void *context);

typedef struct gpumem_buffer {
  int64_t size; /* rounded up to a multiple of 512 */
  int32_t device;
} gpumem_buffer;

/* A quantity's value now, its highest value, and the totals of its increases and decreases. */
typedef struct gpumem_counter {
  int64_t current, peak, added, removed;
} gpumem_counter;

/* A number of buffers, their bytes after rounding up, and the bytes that were asked for. */
typedef struct gpumem_tally {
  gpumem_counter buffers, bytes, requested_bytes;
} gpumem_tally;

typedef struct gpumem_stats {
  /* Exact counts of the buffers from alloc. A small buffer has at most 1 MiB. */
  gpumem_tally all, small, large;
  /* Bytes of the device's whole allocator. Reserved bytes are taken from the driver. Pending bytes are freed, but
   * a stream may still be using them. Held bytes are freed, but a graph uses them. */
  int64_t reserved, peak_reserved, pending, held, limit;
  /* The number of allocations that failed, and the number of times that an allocation made the host wait for the
   * whole device. */
  int64_t failures, retries;
} gpumem_stats;

/* How a device's reserved bytes are laid out. */
typedef struct gpumem_layout {
  /* The number of gpumem's allocations from the driver (pages and plain segments), and their bytes. Each one that
   * is added or removed is one driver call. */
  gpumem_counter segments, reserved;
  /* The number of free blocks in the caches, and the free bytes that cannot go back to the driver because they
   * share a page with live buffers. These two are measured only when you call layout, so their peaks and totals
   * cover only those moments. With more than 256 blocks they may be out of date, by up to one allocation or free
   * for every 16 blocks. */
  gpumem_counter free_blocks, stranded;
  /* The number of times that gpumem has made the host wait for the whole device. */
  int64_t device_waits;
  /* The bytes that count towards the limit of set_default_limit. */
  int64_t default_bytes;
} gpumem_layout;

typedef struct gpumem_pool_usage {
  /* The bytes of the pool's live buffers, all the bytes that the pool holds, and the limit from
   * pool_set_live_limit (0 if there is none). */
  int64_t live, reserved, live_limit;
} gpumem_pool_usage;

/* What sleep has done, in bytes. */
typedef struct gpumem_slept {
  /* The GPU memory that went back to the driver, and the pinned host memory that holds the saved contents. */
  int64_t released, saved;
  /* The memory that had to stay on the devices:
   * - plain: plain segments.
   * - shared: the pages under buffers that you passed to share.
   * - registered: pools that NCCL may have mapped for itself, because a graph with NCCL's kernels uses them and
   *   NCCL_GRAPH_REGISTER is not 0. */
  int64_t plain, shared, registered;
} gpumem_slept;

/* A device's memory that has spilled to the host. */
typedef struct gpumem_spill_stats {
  /* The host bytes that buffers are using; all the host bytes held for spill, and their peak; and the limit from
   * set_spill. */
  int64_t spilled, reserved, peak_reserved, limit;
  /* The number of buffers that have spilled so far. */
  int64_t spills;
} gpumem_spill_stats;

typedef struct gpumem_addresses {
  size_t count;
  const uintptr_t *items;
} gpumem_addresses;

typedef enum gpumem_state { GPUMEM_IDLE, GPUMEM_LIVE, GPUMEM_PENDING } gpumem_state;

/* A part of a segment. A buffer is usually one block. A buffer that gpumem has stitched together from several free
 * ranges has one block for each range. */
typedef struct gpumem_block {
  uintptr_t buffer; /* the address that alloc returned, or 0 if idle */
  int64_t size, requested_bytes;
  gpumem_state state;
} gpumem_block;

/* A range of addresses that belongs to one pool. */
typedef struct gpumem_segment {
  uintptr_t address, stream;
  int64_t size;
  const char *pool; /* the pool's name */
  int32_t small, plain;
  size_t block_count;
  const gpumem_block *blocks; /* in order of address, with no gaps */
} gpumem_segment;

typedef struct gpumem_event {
  /* action has PyTorch's names: alloc, free_requested, free_completed, segment_alloc, segment_free, segment_map or
   * oom. pool is the pool's name. In every oom event, address holds the bytes that the device had free at the most
   * recent failure. */
  const char *action, *pool;
  uintptr_t address, stream;
  int64_t size, microseconds; /* since the Unix epoch */
  gpumem_tag tag;
} gpumem_event;

typedef struct gpumem_snapshot {
  size_t segment_count, event_count;
  const gpumem_segment *segments; /* GPU memory only: the sizes add up to the reserved bytes */
  const gpumem_event *events;     /* oldest first */
} gpumem_snapshot;

typedef enum gpumem_format { GPUMEM_FORMAT_JSON, GPUMEM_FORMAT_TORCH } gpumem_format;

/* Text by which another process on this machine can import a buffer. Keep it secret. */
typedef struct gpumem_share {
  char text[96];
} gpumem_share;

typedef struct gpumem_api {
  uint32_t version;

  /* Returns the message of this thread's latest failed call. The text is valid until the thread's next failure. */
  const char *(*last_error)(void);
  /* Frees a result of pool_buffers or snapshot. */
  void (*release)(const void *result);

  /* Call open before the functions below. Each open needs one close, and the last close gives all memory back.
   * config may be NULL, and only the first open reads it. gpumem touches no device until a call names that device. */
  gpumem_status (*open)(const gpumem_config *config);
  gpumem_status (*close)(void);

  /* Allocates size bytes for work on stream. The bytes are not zeroed, and a size of 0 gives NULL. Pool 0 means
   * the default pool or, while the stream is capturing, the pool of that capture. */
  gpumem_status (*alloc)(gpumem_stream stream, size_t size, gpumem_pool pool, gpumem_tag tag, void **address);
  /* Frees a buffer without waiting. The work that is already queued on the buffer's stream, and on the streams
   * that you passed to use, can still use the buffer. NULL is ignored. In a forked child, free does nothing. */
  gpumem_status (*free)(void *address, gpumem_tag tag);
  /* Like free, with the signature that a destructor needs. An error is logged. */
  void (*free_quickly)(void *address);
  /* Declares that another stream, of any device, works on the buffer that starts at address. The declaration holds
   * until the buffer is freed. */
  gpumem_status (*use)(const void *address, gpumem_stream stream);
  /* Describes the live buffer that starts at address. */
  gpumem_status (*lookup)(const void *address, gpumem_buffer *buffer);

  /* Creates a non-blocking stream, with the flag GPUMEM_STREAM_ANNOUNCED. gpumem owns the stream: give it back
   * with stream_retire, and do not destroy it. */
  gpumem_status (*stream_create)(int32_t device, gpumem_stream *stream);
  /* Makes gpumem forget a stream. Call it after you have queued the stream's last work, and before you destroy the
   * stream. It does not wait, and the stream's buffers stay valid. For a fleeting stream the call is optional and
   * may be repeated: it only lets the memory freed so far be reused. */
  gpumem_status (*stream_retire)(gpumem_stream stream);
  /* Lets the kernels of device peer read and write the buffers of device. */
  gpumem_status (*add_peer)(int32_t device, int32_t peer);

  /* Opens the pool that has this name on the device, and creates the pool if it is not open. Each pool_open needs
   * one pool_close. Buffers stay valid after the last pool_close. But a graph pool's graphs must not be launched
   * after it, and that pool's memory returns at the next trim, shortage of memory or synchronize. */
  gpumem_status (*pool_open)(int32_t device, const char *name, gpumem_pool_kind kind, gpumem_pool *pool);
  gpumem_status (*pool_close)(gpumem_pool pool);
  /* Gives the id of the open pool that has this name, and its count of opens. Both are 0 if there is no such pool. */
  gpumem_status (*pool_find)(int32_t device, const char *name, gpumem_pool *pool, int32_t *opens);
  /* Limits the memory that the pool can grow to. 0 means no limit. */
  gpumem_status (*pool_set_limit)(gpumem_pool pool, int64_t bytes);
  /* Lists the pool's live buffers, in order of address. Pass the result to release. */
  gpumem_status (*pool_buffers)(gpumem_pool pool, const gpumem_addresses **buffers);

  /* These two announce a capture into a GPUMEM_POOL_GRAPH. Call capture_begin just before cuStreamBeginCapture,
   * and capture_end just after cuStreamEndCapture.
   *
   * cu_graph is the captured CUgraph. gpumem reads it to find the buffers from outside the pool that the graph
   * uses, including buffers of any device that has this device as a peer. Those buffers keep their memory until
   * graph_finished, even if you free them. Pass 0 if the capture failed or its graph is gone. gpumem then keeps
   * only the buffers that were freed or passed to use during the capture.
   *
   * Launch the graph on stream, or order the launch after the work that stream has at capture_end. If the graph
   * keeps a freed buffer of a fleeting stream, capture_end may wait for the device. */
  gpumem_status (*capture_begin)(gpumem_stream stream, gpumem_pool pool, gpumem_graph *graph);
  gpumem_status (*capture_end)(gpumem_graph graph, uintptr_t cu_graph);
  /* Declares that the graph's last launch has finished, which releases the freed buffers that were kept for the
   * graph. It makes no CUDA call, so the destructor of a CUDA user object may call it. */
  void (*graph_finished)(gpumem_graph graph);

  /* Records which of a graph pool's buffers are live, so that checkpoint_restore can return the pool to this
   * state. From then on, gpumem keeps no freed buffer from outside the pool for the pool's graphs: a caller that
   * restores checkpoints must track the graphs' inputs itself. */
  gpumem_status (*checkpoint_save)(gpumem_pool pool, gpumem_checkpoint *checkpoint);
  /* Makes the checkpoint's buffers live again at their old addresses, and frees the pool's other buffers. It may
   * wait for streams that you passed to use. If it fails, it has freed nothing. */
  gpumem_status (*checkpoint_restore)(gpumem_checkpoint checkpoint);
  /* Forgets a checkpoint. */
  gpumem_status (*checkpoint_drop)(gpumem_checkpoint checkpoint);

  /* Lets other processes import the buffer that starts at address, until the buffer is freed. An importer can
   * reach the whole of each page that the buffer touches. You must order the work of both processes, and keep the
   * buffer until the importers are done. A sleep leaves those pages on the GPU. */
  gpumem_status (*share)(const void *address, gpumem_share *share);
  /* Maps a buffer that another process has shared, and gives its address in this process. */
  gpumem_status (*import_open)(int32_t device, const gpumem_share *share, void **address);
  /* Waits for the device, and then unmaps the import's pages, except those that another open import needs. Each
   * import_open needs one import_close. */
  gpumem_status (*import_close)(void *address);

  /* Limits the bytes reserved on a device. 0 means no limit. The call creates no CUDA context. */
  gpumem_status (*set_limit)(int32_t device, int64_t bytes);
  /* Gives the size of a buffer that could be allocated now without waiting. */
  gpumem_status (*available)(int32_t device, int64_t *bytes);
  /* Gives idle memory back to the driver. If pool is NULL, it gives back all idle memory. Otherwise it gives back
   * as much as the pools of that name hold. trim first waits for the device's work, unless an announced capture is
   * open. Streams with undeclared uses cause that wait only if they have memory to give back. */
  gpumem_status (*trim)(int32_t device, const char *pool, gpumem_tag tag);

  /* Gives a device's counters. */
  gpumem_status (*stats)(int32_t device, gpumem_stats *stats);
  /* Sets each peak to the current value. */
  gpumem_status (*reset_peaks)(int32_t device);
  /* Sets failures, retries and each counter's added and removed to 0. */
  gpumem_status (*reset_totals)(int32_t device);
  /* Starts an empty history, which keeps up to this many of each device's latest events. 0 turns the history off. */
  gpumem_status (*set_history)(size_t events);
  /* Describes a device's segments and history. If pool is not NULL, it describes only the segments of the pools of
   * that name. Pass the result to release. */
  gpumem_status (*snapshot)(int32_t device, const char *pool, const gpumem_snapshot **snapshot);
  /* Writes a snapshot of every device in use to a file, which the command "gpumem snapshot" reads. */
  gpumem_status (*snapshot_save)(const char *path, gpumem_format format);

  /* Allocates an elastic buffer, which has a fixed address and size, but has memory only in the ranges that you
   * back. Memory comes in units of GPUMEM_ELASTIC_UNIT, and a unit has memory while any of its bytes is backed.
   * The size is rounded up to whole units. use, lookup and free accept the address like any other. The streams
   * passed to the elastic functions must be neither fleeting nor capturing. In gpumem_stats, an elastic buffer
   * counts only in the bytes of the whole allocator, and not in all, small or large. */
  gpumem_status (*elastic_alloc)(gpumem_stream stream, int64_t size, gpumem_pool pool, void **address);
  /* Backs a range with memory: all of the range or, on failure, none of it. Later work on stream may use the
   * range. Any other stream must first wait for an event recorded on stream. */
  gpumem_status (*elastic_back)(void *address, gpumem_stream stream, int64_t offset, int64_t size);
  /* Frees a range's memory without waiting. The work that is already queued on the streams that you passed to
   * elastic_alloc, elastic_back and use can still use the range. So call use for any stream that launches a graph
   * which touches the buffer. */
  gpumem_status (*elastic_give_back)(void *address, int64_t offset, int64_t size);

  /* Puts a pool to sleep: waits for the work that uses the pool, and then gives the pool's memory back but keeps
   * its addresses. The contents are saved on the host, unless keep_contents is 0. Until pool_wake, you may free
   * the pool's buffers, but no work may touch them. gpumem sees the launches only of graphs from graph_record, so
   * first wait for those of any other graph yourself. */
  gpumem_status (*pool_sleep)(gpumem_pool pool, int32_t keep_contents);
  /* Gives a sleeping pool memory again, at the same addresses, and restores any saved contents. If it fails, the
   * whole pool is still asleep. */
  gpumem_status (*pool_wake)(gpumem_pool pool);
  /* Makes a read-only pool's next sleep copy the buffer that starts at address. If address is NULL, that sleep
   * copies every buffer. */
  gpumem_status (*pool_mark_changed)(gpumem_pool pool, const void *address);

  /* Calls work, and captures what it queues on stream as a graph of a GPUMEM_POOL_SCRATCH. Inside work, alloc on
   * stream with pool 0 gives scratch, and a buffer that work leaves live becomes an output of the graph. alloc
   * with this pool's id gives a lasting buffer, which overlaps no scratch. */
  gpumem_status (*graph_record)(gpumem_stream stream, gpumem_pool pool, gpumem_work work, void *context, gpumem_graph *graph);
  /* Launches a graph from graph_record, after its pool's earlier launches and lent work. If another thread is
   * inside lend on that pool, graph_launch waits until the lent work has returned. So lent work must never wait
   * for a graph_launch. */
  gpumem_status (*graph_launch)(gpumem_graph graph, gpumem_stream stream);
  /* Destroys a graph from graph_record, without waiting. The pool's last pool_close does the same to all its
   * graphs. */
  gpumem_status (*graph_close)(gpumem_graph graph);
  /* Lends a pool's scratch to work, which runs now and is not captured. gpumem orders the work as if it were one
   * of the pool's launches. Inside work, alloc on stream with pool 0 gives scratch, which is freed when work
   * returns. alloc with this pool's id gives a buffer that outlives the call. */
  gpumem_status (*lend)(gpumem_stream stream, gpumem_pool pool, gpumem_work work, void *context);
  /* Call this inside a gpumem_work to make a buffer a transient output. The buffer stays in the scratch, so it is
   * valid only until the pool's next launch or lend. Call use before each read of the buffer, on any stream, and
   * free the buffer as usual. */
  gpumem_status (*transient)(const void *address);

  /* Since version 2. */

  /* Waits for all the device's work, as cudaDeviceSynchronize does. Memory that was freed before the call on
   * streams with undeclared uses can then pass to other streams. During an announced capture, the call fails and
   * leaves the capture intact. It breaks an unannounced capture in which nothing has been allocated, because
   * gpumem does not know of that capture. */
  gpumem_status (*synchronize)(int32_t device);
  /* Like alloc from pool 0, but only if a cached block can serve the request at once. Otherwise it gives NULL with
   * GPUMEM_OK, so that you can free what you no longer need before the cache grows. It may also give NULL if the
   * stream is fleeting or not announced, or if the calls for its device name several streams. */
  gpumem_status (*alloc_cached)(gpumem_stream stream, size_t size, gpumem_tag tag, void **address);
  /* Gives more counters for a device. reset_peaks and reset_totals apply to these counters too. */
  gpumem_status (*layout)(int32_t device, gpumem_layout *layout);
  /* Gives a pool's bytes. */
  gpumem_status (*pool_usage)(gpumem_pool pool, gpumem_pool_usage *usage);
  /* Limits the bytes of the pool's live buffers exactly, and lets the pool grow to only a few MiB more. It
   * replaces any limit from pool_set_limit. 0 means no limit. */
  gpumem_status (*pool_set_live_limit)(gpumem_pool pool, int64_t bytes);
  /* Like alloc, but at the address of a freed buffer, such as an address that a graph uses. The bytes there are
   * left as they are. A size of 0 allocates nothing.
   * - The memory must still belong to this stream and pool, or the status is GPUMEM_ERROR_INVALID. In a graph
   *   pool, freed memory stays with its stream.
   * - If another buffer is in the way, or a stream that you passed to use has not finished with the memory, the
   *   status is GPUMEM_ERROR_BUSY.
   * - If only a wait for the whole device can show that such a stream has finished, alloc_at makes that wait. */
  gpumem_status (*alloc_at)(gpumem_stream stream, size_t size, gpumem_pool pool, gpumem_tag tag, void *address);
  /* Like trim with a NULL name, for a library that keeps its buffers in this pool. The two calls differ only while
   * a graph from an unannounced capture lives, because gpumem then keeps the freed memory that the graph might
   * use. trim_for releases that memory from this pool alone. trim releases it from pool 0, or from the pools that
   * it names. */
  gpumem_status (*trim_for)(gpumem_pool pool, gpumem_tag tag);
  /* Sets a second limit, for a library that uses only pool 0 and graph pools, as PyTorch does. It limits the bytes
   * that those pools hold. Other pools may grow past it, but while they hold nothing, it also limits the device's
   * reserved bytes. gpumem_stats.limit is the smaller of this limit and that of set_limit. */
  gpumem_status (*set_default_limit)(int32_t device, int64_t bytes);
  /* The fast path of alloc and free, for a caller that must not wait, such as a thread that holds Python's GIL.
   * try_free sets a buffer aside, and try_alloc gives that buffer to the next request of about its size. Neither
   * reports an error. If try_alloc returns NULL, or try_free returns 0, the call has done nothing, and you must
   * call alloc or free. */
  void *(*try_alloc)(gpumem_stream stream, size_t size, gpumem_pool pool);
  int32_t (*try_free)(void *address);
  /* Counts the pool's free blocks. Unlike pool_usage, it takes time in proportion to the number of the pool's
   * buffers. */
  gpumem_status (*pool_free_blocks)(gpumem_pool pool, int64_t *count);

  /* Puts every pool of every device to sleep or, on failure, none. It waits for the devices, and fails during a
   * capture. It saves the live buffers and the whole of each graph pool on the host. discard is an array of count
   * pools whose contents are not saved. Until wake, alloc fails. You may free buffers, but a kernel that touches a
   * buffer ends the CUDA context, unless that memory stayed on the device (see gpumem_slept). */
  gpumem_status (*sleep)(const gpumem_pool *discard, size_t count, gpumem_slept *slept);
  /* Wakes every pool except those in leave, which is an array of count pools of the kinds that pool_sleep accepts.
   * The cached memory comes back too if there is room. If wake fails, the devices that had no room are still
   * asleep, and you can call wake again. */
  gpumem_status (*wake)(const gpumem_pool *leave, size_t count);
  /* Returns GPUMEM_ERROR_ASLEEP if launching this graph from capture_begin would touch memory that is asleep. If
   * graph is 0 or any other id, it returns that status if any memory is asleep. */
  gpumem_status (*graph_check)(gpumem_graph graph);
  /* Limits the pinned host memory that each device keeps after a wake for use by the next sleep, and releases any
   * excess now. The limit starts at 1 GiB. The excess after a later wake is released in the background, which
   * stalls other CUDA calls. */
  gpumem_status (*set_host_cache)(int64_t bytes);
  /* Keeps this many bytes of the device free for other users. gpumem does not grow into that room, and gives idle
   * memory back now if less is free. The call creates no CUDA context. */
  gpumem_status (*set_headroom)(int32_t device, int64_t bytes);
  /* These two measure how much memory is left for elastic buffers. Between the calls, run the largest steps that
   * your program will run. budget_end gives the bytes that all elastic buffers together may have, and keeps the
   * rest of the memory for those steps. Both calls wait for the device. If bytes is NULL, budget_end only cancels
   * the measurement. */
  gpumem_status (*budget_begin)(int32_t device);
  gpumem_status (*budget_end)(int32_t device, int64_t *bytes);

  /* Lets each device use up to this many bytes of host memory for buffers that would otherwise fail to allocate.
   * The limit starts at the size in the environment variable GPUMEM_SPILL, or at 0. The call creates no CUDA
   * context. If the driver refuses host pages for a device that is in use, set_spill returns
   * GPUMEM_ERROR_UNSUPPORTED. For a device that is not in use yet, the calls that would start using it return that
   * status. */
  gpumem_status (*set_spill)(int64_t bytes);
  /* Adds delta to a count of pauses: pass 1 to pause spill, and -1 to resume it. While the count is above 0, no
   * allocation spills, on any thread. */
  gpumem_status (*pause_spill)(int32_t delta);
  /* Like alloc, but ignores GPUMEM_STREAM_ASK_BEFORE_SPILL. site is text that says where the request comes from,
   * or NULL. If the buffer spills, the log and snapshots name the buffer by that text. */
  gpumem_status (*alloc_spilling)(gpumem_stream stream, size_t size, gpumem_pool pool, gpumem_tag tag, const char *site, void **address);
  /* Says how much a device has spilled to the host. */
  gpumem_status (*spill_stats)(int32_t device, gpumem_spill_stats *stats);
} gpumem_api;

/* Returns the table. Pass GPUMEM_VERSION. The result is NULL if the library is older than that version. */
const gpumem_api *gpumem_get_api(uint32_t version);

#ifdef __cplusplus
}
#endif

#endif
