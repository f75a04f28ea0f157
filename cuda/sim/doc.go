// Package sim is a CUDA driver that needs no GPU, for testing code that manages
// device memory and streams. It holds real bytes, follows the driver's rules
// for threads and captures, and reports mistakes that a GPU would hide.
//
// # Races
//
// Two accesses to the same physical bytes race if one is a write and nothing
// orders them. Stream order, events and graph edges order accesses, and so does
// the host: work comes after whatever a successful query, a synchronize or a
// blocking free had shown to be finished before that work was enqueued. The
// order in which the simulator happens to run work does not matter.
//
// [Driver.Err] reports races, accesses to memory that is unmapped or closed to
// the device, and memory taken away from work that may still be using it.
// [Driver.Leaks] reports what was never released.
//
// # When work runs
//
// Work runs inside the call that enqueues it, unless [Driver.Hold] holds it
// back or [Config.Lazy] is set.
//
// # Kernels
//
// [Driver.Enqueue] stands in for a kernel by declaring what it reads and
// writes. [Driver.Register] supplies a kernel as a Go function. The simulator
// cannot see the host's own loads and stores: declare them with [Driver.Host].
// Methods that are not part of [cuda.Driver] are not counted as calls, and
// [Driver.Fail] does not affect them.
//
// [Driver.SetNextLaunch], [Driver.CaptureGraph] and [Driver.CaptureNode] stand in
// for the calls by which libraries make weak edges and other kinds of node.
//
// # Other machines
//
// [Config] can stand in for an integrated GPU, for WSL2, and for a driver that
// does all that cuda.h allows. On every machine, peer access opens only plain
// allocations to another device: mapped pages need MemSetAccess.
//
// # Differences from a GPU
//
// A bad access is reported and skipped, and the context stays usable. Streams,
// graphs and modules take no device memory. MemcpyAsync takes only device,
// pinned and managed addresses. There is no other process, so no IPC handle can be opened.
package sim
