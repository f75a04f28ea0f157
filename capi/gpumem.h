/* The C interface of gpumem, a caching allocator for CUDA device memory.
 *
 * All calls go through one table of functions. libgpumem.so gives it out by
 * gpumem_get_api, and a Go program that links gpumem by capi.Interface.Table.
 * Any function may be called from any thread. docs/c.md is the manual.
 *
 * Signals. libgpumem.so holds Go's runtime. Its threads block every signal but
 * SIGURG and those of faults (SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP and
 * SIGSTKFLT), and a thread's first call unblocks those on that thread for good.
 * - A handler that interrupts a call runs on one of Go's stacks, and nothing
 *   detects an overrun. It may use 200 KiB without SA_ONSTACK. With that flag,
 *   which Go adds to the handlers that exist at load, it has about 16 KiB, unless
 *   the thread called sigaltstack before its first call of gpumem.
 * - A handler must not call gpumem, nor leave a call by longjmp.
 * - Go unblocks SIGCHLD, SIGPROF and SIGRTMIN on each thread that is new to it, and
 *   gpumem blocks them again a microsecond later. For that, leave SIGURG's handler
 *   in place, and do not set GODEBUG=asyncpreemptoff=1. A program that blocks and
 *   waits for SIGPROF or SIGCHLD should give it a handler too, which never runs.
 *   Otherwise one that is sent in that microsecond can have its default action.
 * - A handler for a fault needs SA_ONSTACK, and should pass on what is not its own.
 * In a Go program, the rules of package os/signal apply instead: every handler
 * that C installs needs SA_ONSTACK.
 */
#ifndef GPUMEM_H
#define GPUMEM_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later versions only add to the end of the table, and add statuses and flags. */
#define GPUMEM_VERSION 2

#define GPUMEM_ELASTIC_UNIT (INT64_C(2) << 20)

typedef enum gpumem_status {
  GPUMEM_OK = 0,
  GPUMEM_ERROR_OUT_OF_MEMORY = 1,
  GPUMEM_ERROR_INVALID = 2,         /* an argument that makes no sense */
  GPUMEM_ERROR_UNKNOWN_ADDRESS = 3, /* not the address of a live buffer */
  GPUMEM_ERROR_CLOSED = 4,          /* the interface, or the pool, is not open */
  GPUMEM_ERROR_CAPTURE = 5,         /* the call would break a capture, or one was not announced */
  GPUMEM_ERROR_BUSY = 6,
  GPUMEM_ERROR_UNSUPPORTED = 7,
  GPUMEM_ERROR_NO_DRIVER = 8,
  GPUMEM_ERROR_DRIVER = 9,  /* a CUDA call failed */
  GPUMEM_ERROR_FORKED = 10, /* the process is a forked child of the one that loaded gpumem */
  GPUMEM_ERROR_LEAKED = 11, /* close found buffers that were never freed */
  GPUMEM_ERROR_OTHER = 12,
  GPUMEM_ERROR_ASLEEP = 13,   /* call wake or pool_wake first */
  GPUMEM_ERROR_TRANSIENT = 14, /* a transient output has been overwritten, or a graph would use one */
  GPUMEM_ERROR_WOULD_SPILL = 15 /* only with GPUMEM_STREAM_ASK_BEFORE_SPILL */
} gpumem_status;

typedef struct gpumem_config {
  /* If not 0, run on so many simulated devices, and load no driver. */
  int32_t simulated_devices;
  /* The size of each. 0 means 141 GiB. */
  int64_t simulated_bytes;
} gpumem_config;

/* A stream is valid until stream_retire, unless it is fleeting. */
enum {
  /* Every capture of the stream is announced by capture_begin, so an allocation
   * need not ask the driver. The first call that names a stream settles this. */
  GPUMEM_STREAM_ANNOUNCED = 1,
  /* The stream may be destroyed without notice, so gpumem touches it only in
   * calls that name it. Those take a few microseconds. Other streams get its freed
   * memory only after the next of them, a trim, a shortage or synchronize. */
  GPUMEM_STREAM_FLEETING = 2,
  /* Other streams may work on this stream's buffers with no call of use, as under
   * PyTorch and CuPy. The stream itself reuses a freed buffer at once, in the same pool.
   * The memory goes anywhere else only after all the work that the device and its peers
   * had at the free. Giving such a buffer to use only delays its reuse: you must order
   * the other stream's first access after this stream's earlier work.
   *
   * Together with GPUMEM_STREAM_FLEETING, or with neither other flag, it also allows
   * alloc during a capture that nobody announced. The graph then keeps that memory
   * for as long as it lives.
   *
   * The first call that names a stream settles this flag. Calls that disagree are served
   * as if the stream were fleeting. lend refuses such a stream. Since version 2. */
  GPUMEM_STREAM_UNDECLARED_USES = 4,
  /* Where alloc would spill to the host, it gives GPUMEM_ERROR_WOULD_SPILL and counts no failure. The caller can
   * then free what it can, and call alloc_spilling. This flag concerns only the call that has it. Since version 2. */
  GPUMEM_STREAM_ASK_BEFORE_SPILL = 8
};

typedef struct gpumem_stream {
  /* A CUstream or cudaStream_t of the device's primary context. 0 is the legacy
   * default stream. The per-thread default stream needs GPUMEM_STREAM_UNDECLARED_USES,
   * and always counts as fleeting. */
  uintptr_t handle;
  int32_t device;
  uint32_t flags;
} gpumem_stream;

/* Ids are never 0, and never reused, even after close. */
typedef uint64_t gpumem_pool, gpumem_graph, gpumem_checkpoint;

/* A number of the caller's own that the history keeps with an event, or 0. */
typedef uint64_t gpumem_tag;

typedef enum gpumem_pool_kind {
  GPUMEM_POOL_EAGER = 0,
  /* cuMemAlloc memory, as cudaIpcGetMemHandle needs. */
  GPUMEM_POOL_PLAIN = 1,
  /* For captures. A freed block is reused by the pool's later allocations on its
   * stream, so the caller must order the launches of the pool's graphs. */
  GPUMEM_POOL_GRAPH = 2,
  /* An eager pool that can sleep. */
  GPUMEM_POOL_SLEEPABLE = 3,
  /* The same for weights. It keeps its host copy while awake, so a later sleep copies
   * only the buffers that are new, have a new checksum, or were given to pool_mark_changed. */
  GPUMEM_POOL_READ_ONLY = 4,
  /* For graph_record and lend. gpumem orders the launches, and so the graphs and the
   * lent work all share one scratch. It can sleep. Fleeting streams, and those of
   * other devices, cannot use it. */
  GPUMEM_POOL_SCRATCH = 5
} gpumem_pool_kind;

/* Work for graph_record or lend, which call it once, on the calling thread. If it fails
 * they free what it allocated from the pool, and return its status. It must return:
 * no exception or longjmp may leave it. */
typedef gpumem_status (*gpumem_work)(void *context);

typedef struct gpumem_buffer {
  int64_t size; /* rounded up to a multiple of 512 */
  int32_t device;
} gpumem_buffer;

typedef struct gpumem_counter {
  int64_t current, peak, added, removed;
} gpumem_counter;

typedef struct gpumem_tally {
  gpumem_counter buffers, bytes, requested_bytes;
} gpumem_tally;

typedef struct gpumem_stats {
  /* Exact counts of the buffers from alloc. Small ones have up to 1 MiB. */
  gpumem_tally all, small, large;
  /* Bytes of the whole allocator. Pending ones are freed but may still be in use
   * on a stream, and held ones are freed but used by a graph. */
  int64_t reserved, peak_reserved, pending, held, limit;
  /* Allocations that failed, and the times that one waited on the host for the whole device. */
  int64_t failures, retries;
} gpumem_stats;

/* How a device's reserved bytes are laid out. */
typedef struct gpumem_layout {
  /* The driver's allocations, which are pages and plain segments, and their bytes. Each
   * one that is added or removed is one call of the driver. */
  gpumem_counter segments, reserved;
  /* The free blocks of the caches, and the free bytes that cannot go back to the driver
   * since they share a page with live ones. Each call of layout measures these two, so
   * their peaks and totals cover only the moments of those calls. Among more than 256
   * blocks, they may lag by an allocation or a free for every 16 blocks. */
  gpumem_counter free_blocks, stranded;
  /* The times that gpumem has made the host wait for the whole device. */
  int64_t device_waits;
  /* The bytes that count towards the limit of set_default_limit. */
  int64_t default_bytes;
} gpumem_layout;

typedef struct gpumem_pool_usage {
  /* The bytes of the pool's live buffers, the bytes that it holds in all, and its limit
   * from pool_set_live_limit or 0. */
  int64_t live, reserved, live_limit;
} gpumem_pool_usage;

/* What sleep has done, in bytes. */
typedef struct gpumem_slept {
  /* What went back to the driver, and the pinned host memory that holds contents. */
  int64_t released, saved;
  /* What stayed on the devices: plain segments; the pages under buffers that were given to share; and the pools
   * of which NCCL may have its own mapping, since a graph with its kernels uses them and NCCL_GRAPH_REGISTER is not 0. */
  int64_t plain, shared, registered;
} gpumem_slept;

/* A device's memory that has spilled to the host. */
typedef struct gpumem_spill_stats {
  /* The bytes under buffers; the bytes held in all, with their peak; and the most that may be held. */
  int64_t spilled, reserved, peak_reserved, limit;
  /* The buffers that have had any. */
  int64_t spills;
} gpumem_spill_stats;

typedef struct gpumem_addresses {
  size_t count;
  const uintptr_t *items;
} gpumem_addresses;

typedef enum gpumem_state { GPUMEM_IDLE, GPUMEM_LIVE, GPUMEM_PENDING } gpumem_state;

/* A buffer is one block or, if it is stitched together from holes, several. */
typedef struct gpumem_block {
  uintptr_t buffer; /* the address that alloc returned, or 0 if idle */
  int64_t size, requested_bytes;
  gpumem_state state;
} gpumem_block;

typedef struct gpumem_segment {
  uintptr_t address, stream;
  int64_t size;
  const char *pool; /* its name */
  int32_t small, plain;
  size_t block_count;
  const gpumem_block *blocks; /* they tile the segment in order */
} gpumem_segment;

typedef struct gpumem_event {
  /* As in PyTorch: alloc, free_requested, free_completed, segment_alloc,
   * segment_free, segment_map or oom. The address of an oom is the bytes that
   * the device had free at the latest one. */
  const char *action, *pool;
  uintptr_t address, stream;
  int64_t size, microseconds; /* since the Unix epoch */
  gpumem_tag tag;
} gpumem_event;

typedef struct gpumem_snapshot {
  size_t segment_count, event_count;
  const gpumem_segment *segments; /* their sizes add up to the reserved bytes, so none is on the host */
  const gpumem_event *events;     /* oldest first */
} gpumem_snapshot;

typedef enum gpumem_format { GPUMEM_FORMAT_JSON, GPUMEM_FORMAT_TORCH } gpumem_format;

/* Names a buffer to another process on this machine. It is a secret. */
typedef struct gpumem_share {
  char text[96];
} gpumem_share;

typedef struct gpumem_api {
  uint32_t version;

  /* The message of this thread's latest failed call. It lasts until the next. */
  const char *(*last_error)(void);
  /* Gives back a result of pool_buffers or snapshot. */
  void (*release)(const void *result);

  /* Opens are counted, and the last close gives all memory back. config may be
   * NULL, and counts only for the first. No device is touched until it is named. */
  gpumem_status (*open)(const gpumem_config *config);
  gpumem_status (*close)(void);

  /* Returns size bytes, not zeroed, for work on stream. Size 0 gives NULL. Pool 0
   * is the default pool or, while the stream is capturing, the graph's. */
  gpumem_status (*alloc)(gpumem_stream stream, size_t size, gpumem_pool pool, gpumem_tag tag, void **address);
  /* Frees after the work queued so far on the buffer's stream and on those given
   * to use, without waiting. NULL is ignored. In a forked child it does nothing. */
  gpumem_status (*free)(void *address, gpumem_tag tag);
  /* The same with no tag, for a destructor. An error is logged. */
  void (*free_quickly)(void *address);
  /* Says that work on another stream, of any device, uses the buffer that starts at
   * address, from now until it is freed. */
  gpumem_status (*use)(const void *address, gpumem_stream stream);
  /* Describes the live buffer that starts at address. */
  gpumem_status (*lookup)(const void *address, gpumem_buffer *buffer);

  /* Makes a non-blocking stream, which stream_retire gives back. */
  gpumem_status (*stream_create)(int32_t device, gpumem_stream *stream);
  /* Call this after queuing a stream's last work and before destroying it. It does
   * not wait, and the stream's buffers stay valid. For a fleeting stream it is
   * optional, may be repeated, and only lets the freed buffers be reused now. */
  gpumem_status (*stream_retire)(gpumem_stream stream);
  /* Lets peer's kernels read and write the buffers of device. */
  gpumem_status (*add_peer)(int32_t device, int32_t peer);

  /* Opens the pool of that name, making it if it is not open. Opens are counted.
   * Buffers outlast the last close. A graph pool's graphs may not be launched after
   * it, and its memory returns at the next trim, shortage or synchronize. */
  gpumem_status (*pool_open)(int32_t device, const char *name, gpumem_pool_kind kind, gpumem_pool *pool);
  gpumem_status (*pool_close)(gpumem_pool pool);
  /* Gives an open pool and its count of opens, or 0 for both. */
  gpumem_status (*pool_find)(int32_t device, const char *name, gpumem_pool *pool, int32_t *opens);
  /* Bounds the pool's growth. 0 means no limit. */
  gpumem_status (*pool_set_limit)(gpumem_pool pool, int64_t bytes);
  /* Lists the pool's live buffers, in order of address. */
  gpumem_status (*pool_buffers)(gpumem_pool pool, const gpumem_addresses **buffers);

  /* Call these just before cuStreamBeginCapture and just after cuStreamEndCapture.
   * cu_graph is read for the buffers from outside the pool that it uses, which then
   * stay in place even if freed. That includes those of a device that has this one as a peer.
   * Pass 0 if the capture failed or its graph is gone: only the buffers that were freed or
   * given to use then stay.
   * Launch the graph on stream, or after the work that stream has at capture_end. If the graph
   * keeps a freed buffer of a fleeting stream, capture_end may wait for the device. */
  gpumem_status (*capture_begin)(gpumem_stream stream, gpumem_pool pool, gpumem_graph *graph);
  gpumem_status (*capture_end)(gpumem_graph graph, uintptr_t cu_graph);
  /* Says that the graph's last launch has finished, which frees what it kept in
   * place. It makes no CUDA call, so a CUDA user object's destructor may call it. */
  void (*graph_finished)(gpumem_graph graph);

  /* Notes which of a graph pool's buffers are live. From then on the pool's graphs
   * keep no outside buffer in place: whoever rewinds a pool tracks addresses. */
  gpumem_status (*checkpoint_save)(gpumem_pool pool, gpumem_checkpoint *checkpoint);
  /* Makes the noted buffers live at their addresses, and frees the pool's others. It may wait
   * for streams that were given to use. If it fails, it has freed nothing. */
  gpumem_status (*checkpoint_restore)(gpumem_checkpoint checkpoint);
  gpumem_status (*checkpoint_drop)(gpumem_checkpoint checkpoint);

  /* Lets other processes import the buffer that starts at address, until it is
   * freed. They can reach the whole of each page that it touches. The caller orders
   * both sides' work, and keeps the buffer until they are done. A sleep leaves those pages in place. */
  gpumem_status (*share)(const void *address, gpumem_share *share);
  gpumem_status (*import_open)(int32_t device, const gpumem_share *share, void **address);
  /* Waits for the device, and unmaps the pages that no other open import is on. Each import_open needs one. */
  gpumem_status (*import_close)(void *address);

  /* Bounds the bytes reserved on a device. 0 means no limit. It makes no context there. */
  gpumem_status (*set_limit)(int32_t device, int64_t bytes);
  /* The size of a buffer that could be allocated now without waiting. */
  gpumem_status (*available)(int32_t device, int64_t *bytes);
  /* Gives idle memory back to the driver: all of it or, unless pool is NULL, as
   * much as the pools of that name hold. Unless an announced capture is open, it first waits
   * for the device's work. For the sake of streams with undeclared uses it waits
   * only if they have memory to give back. */
  gpumem_status (*trim)(int32_t device, const char *pool, gpumem_tag tag);

  gpumem_status (*stats)(int32_t device, gpumem_stats *stats);
  gpumem_status (*reset_peaks)(int32_t device);
  /* Zeroes added, removed, failures and retries. */
  gpumem_status (*reset_totals)(int32_t device);
  /* Starts an empty history of each device's latest events. 0 turns it off. */
  gpumem_status (*set_history)(size_t events);
  /* Describes a device and its history or, unless pool is NULL, only the segments
   * of the pools of that name. */
  gpumem_status (*snapshot)(int32_t device, const char *pool, const gpumem_snapshot **snapshot);
  /* Writes every device in use to a file that the gpumem command reads. */
  gpumem_status (*snapshot_save)(const char *path, gpumem_format format);

  /* An elastic buffer has a fixed address and size, and memory only where it is backed.
   * Memory comes in units of GPUMEM_ELASTIC_UNIT, to which its size is rounded up. A unit has memory while
   * any of its bytes is backed. Give its address to use, lookup and free as any other. Streams may
   * be neither fleeting nor capturing. Of stats, only the whole allocator's bytes count it. */
  gpumem_status (*elastic_alloc)(gpumem_stream stream, int64_t size, gpumem_pool pool, void **address);
  /* Gives memory to all of a range or to none of it, for the later work of stream. Any other
   * stream must first wait for an event of that one. */
  gpumem_status (*elastic_back)(void *address, gpumem_stream stream, int64_t offset, int64_t size);
  /* Frees a range's memory after the work queued so far on the streams given to elastic_alloc,
   * elastic_back and use, without waiting. Call use for a stream that launches a graph over it. */
  gpumem_status (*elastic_give_back)(void *address, int64_t offset, int64_t size);

  /* Waits for the work that uses the pool, gives its memory back and keeps its addresses.
   * Unless keep_contents is 0, the bytes are saved on the host. Until pool_wake its
   * buffers may be freed, but no work may touch them. You must have waited for the
   * launches of graphs that gpumem did not record. */
  gpumem_status (*pool_sleep)(gpumem_pool pool, int32_t keep_contents);
  /* If it fails, the whole pool is still asleep. */
  gpumem_status (*pool_wake)(gpumem_pool pool);
  /* Makes a read-only pool's next sleep copy the buffer that starts at address or, if
   * that is NULL, every one. */
  gpumem_status (*pool_mark_changed)(gpumem_pool pool, const void *address);

  /* Captures what work queues on stream, into a scratch pool. Meanwhile alloc there with
   * pool 0 gives scratch or, if work leaves it live, an output of the graph. With this
   * pool it gives a lasting buffer, which overlaps no scratch. */
  gpumem_status (*graph_record)(gpumem_stream stream, gpumem_pool pool, gpumem_work work, void *context, gpumem_graph *graph);
  /* Queues a recorded graph after its pool's earlier launches and lent work. It waits until
   * lent work on another thread has returned, so that work must not wait for this call. */
  gpumem_status (*graph_launch)(gpumem_graph graph, gpumem_stream stream);
  /* Destroys a recorded graph without waiting, as its pool's last close does. */
  gpumem_status (*graph_close)(gpumem_graph graph);
  /* Runs work eagerly, as if it were one of the pool's launches. Meanwhile alloc on stream
   * with pool 0 gives scratch, which is freed when work returns. With this pool it gives a
   * lasting buffer. */
  gpumem_status (*lend)(gpumem_stream stream, gpumem_pool pool, gpumem_work work, void *context);
  /* In work, makes a buffer an output that stays on the scratch, and is valid until the pool's
   * next launch or lend. Call use before each read of it, on any stream, and free it as ever. */
  gpumem_status (*transient)(const void *address);

  /* Since version 2. */

  /* Waits for all the device's work, as cudaDeviceSynchronize does. Memory that was freed
   * before the call on streams with undeclared uses can then pass to other streams.
   * During an announced capture it only fails. It breaks a capture in which nothing was allocated. */
  gpumem_status (*synchronize)(int32_t device);
  /* alloc from pool 0, if a cached block serves it at once. Otherwise it gives NULL and no error,
   * so that the caller can free what it no longer needs before the cache grows. It may also give
   * NULL if the stream is fleeting or not announced, or if its device's calls name several streams. */
  gpumem_status (*alloc_cached)(gpumem_stream stream, size_t size, gpumem_tag tag, void **address);
  /* reset_peaks and reset_totals apply to these counters too. */
  gpumem_status (*layout)(int32_t device, gpumem_layout *layout);
  gpumem_status (*pool_usage)(gpumem_pool pool, gpumem_pool_usage *usage);
  /* Bounds the bytes of the pool's live buffers exactly, and its growth to a few MiB more.
   * It replaces the bound of pool_set_limit. 0 means no limit. */
  gpumem_status (*pool_set_live_limit)(gpumem_pool pool, int64_t bytes);
  /* alloc at the address of a freed buffer, whose bytes it leaves as they are. A graph may name that
   * address. The memory must still be the stream's in that pool, as it stays in a graph pool, or the
   * status is GPUMEM_ERROR_INVALID. If another buffer is in the way, or a stream that was given to
   * use has not finished with it, the status is GPUMEM_ERROR_BUSY. If only a wait for the whole device
   * can show that such work has ended, it makes that wait. A size of 0 allocates nothing. */
  gpumem_status (*alloc_at)(gpumem_stream stream, size_t size, gpumem_pool pool, gpumem_tag tag, void *address);
  /* trim of all the device's idle memory, for a library that keeps its buffers in this pool. The two
   * differ only while a graph lives whose capture nobody announced. Freed memory that it may use
   * then goes back from this pool alone, where trim gives back that of pool 0 or the named pools. */
  gpumem_status (*trim_for)(gpumem_pool pool, gpumem_tag tag);
  /* A second limit, for a library that uses pool 0 and pools for graphs, as PyTorch does. It bounds the
   * bytes that those pools hold and, while the other pools hold nothing, the reserved bytes too. The other
   * pools may grow past it. The limit in stats is the smaller of the two. */
  gpumem_status (*set_default_limit)(int32_t device, int64_t bytes);
  /* alloc and free for a caller that must not wait, such as one that holds Python's lock. They only keep a freed
   * buffer for the next request of about its size, and never fail. If they return NULL or 0 they have done nothing,
   * and alloc or free must follow. */
  void *(*try_alloc)(gpumem_stream stream, size_t size, gpumem_pool pool);
  int32_t (*try_free)(void *address);
  /* Counts the pool's free blocks. Unlike pool_usage, it takes time in proportion to the pool's buffers. */
  gpumem_status (*pool_free_blocks)(gpumem_pool pool, int64_t *count);

  /* pool_sleep for all pools of all devices, or for none if it fails. It waits for the devices, and is refused during a
   * capture. It saves the live buffers, and all of a graph pool, except in the count pools to discard. Until wake,
   * alloc fails. Buffers may be freed, but a kernel that touches one ends the context, unless its memory stayed. */
  gpumem_status (*sleep)(const gpumem_pool *discard, size_t count, gpumem_slept *slept);
  /* Wakes every pool, except the count pools to leave, which must be of a kind that pool_sleep takes. Cached memory comes
   * back too if there is room. If it fails, the devices that had no room are still asleep, and it can be called again. */
  gpumem_status (*wake)(const gpumem_pool *leave, size_t count);
  /* Fails with GPUMEM_ERROR_ASLEEP if a launch of a graph from capture_begin would touch memory that is
   * asleep. For 0, or an id that names no such graph, it fails if any memory is asleep. */
  gpumem_status (*graph_check)(gpumem_graph graph);
  /* Bounds the pinned memory that each device keeps after a wake for the next sleep, and gives the rest back now.
   * It starts at 1 GiB. What a wake leaves beyond it goes back in the background, which stalls other CUDA calls. */
  gpumem_status (*set_host_cache)(int64_t bytes);
  /* Makes growth leave so many bytes of the device free, and trims until they are. It makes no context there. */
  gpumem_status (*set_headroom)(int32_t device, int64_t bytes);
  /* Between these two, run the largest steps that will come. budget_end then gives the bytes that all elastic
   * buffers together may have, and keeps the rest for such steps. With bytes NULL it only cancels. Both wait for the device. */
  gpumem_status (*budget_begin)(int32_t device);
  gpumem_status (*budget_end)(int32_t device, int64_t *bytes);

  /* Allows each device so many bytes of the host's memory, for buffers that would otherwise fail. It starts at the size
   * in the environment variable GPUMEM_SPILL, or 0. It makes no context. If the driver refuses host pages, the status is
   * GPUMEM_ERROR_UNSUPPORTED: of this call for a device that is in use, and otherwise of the calls that would start using it. */
  gpumem_status (*set_spill)(int64_t bytes);
  /* Adds delta to a count. While that is above 0, no thread's allocation spills. */
  gpumem_status (*pause_spill)(int32_t delta);
  /* alloc that ignores GPUMEM_STREAM_ASK_BEFORE_SPILL. site, which may be NULL, says where the
   * request comes from. If the buffer spills, the log and snapshots name it by that text. */
  gpumem_status (*alloc_spilling)(gpumem_stream stream, size_t size, gpumem_pool pool, gpumem_tag tag, const char *site, void **address);
  gpumem_status (*spill_stats)(int32_t device, gpumem_spill_stats *stats);
} gpumem_api;

/* Pass GPUMEM_VERSION. Returns NULL if the library is older than that. */
const gpumem_api *gpumem_get_api(uint32_t version);

#ifdef __cplusplus
}
#endif

#endif
