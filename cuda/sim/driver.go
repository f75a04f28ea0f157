package sim

import (
	"cmp"
	"fmt"
	"slices"
	"sync"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/cuda"
)

// Config describes the simulated machine. The zero Config is one device of
// 141 GiB with driver 13.0.
type Config struct {
	// Devices is the number of GPUs, which can all be peers.
	Devices int
	// Memory is each device's size in bytes.
	Memory int64
	// Version is 1000*major + 10*minor. Context events need 12050, and batched copies 12080.
	Version int
	// NoVirtualMemory makes the calls of [cuda.VirtualMemory] unsupported.
	NoVirtualMemory bool
	// MaxReservation, unless 0, is the largest size that MemAddressReserve takes.
	MaxReservation int64
	// AddressSpace bounds the sum of all reservations. The default is 128 TiB.
	AddressSpace int64
	// Seed changes the device addresses returned, and their order.
	Seed uint64
	// HostPointerForRegisteredMem lets kernels use memory pinned by
	// MemHostRegister at its host address, and sets the attribute that says so.
	HostPointerForRegisteredMem bool
	// UniqueStreamHandles stops new streams from taking destroyed ones' handles.
	UniqueStreamHandles bool
	// Lazy leaves work queued until the host blocks on it, or calls
	// [Driver.Advance] or [Driver.Finish]. Polling makes no progress, unless
	// [Driver.FinishWhenPolled] says so.
	Lazy bool

	// Integrated makes a GPU that shares the host's memory, as Jetson's does.
	// MemGetInfo then counts PageCache bytes as used, though they can be allocated.
	Integrated bool
	PageCache  int64
	// NotReadyFrom is "MemCreate", "MemMap" or "MemSetAccess". As on WSL2, pages
	// take up memory only from that call on, which gives [cuda.ErrNotReady] if
	// there is none.
	NotReadyFrom string
	// NoRDMA and NoExport refuse those of the [cuda.MemOptions], and clear their
	// attributes. WSL2 has no RDMA.
	NoRDMA, NoExport bool
	// NoHostPages refuses [cuda.MemOptions.OnHost] although the device's attribute says that it is supported, as
	// can happen in a container.
	NoHostPages bool
	// NoManagedMemory refuses managed memory. NoConcurrentManagedAccess, as on
	// Windows, refuses only to prefetch it and advice that names a GPU.
	NoManagedMemory, NoConcurrentManagedAccess bool
	// MappingWaits makes MemUnmap and MemSetAccess wait for the work on every
	// device, as cuda.h allows.
	MappingWaits bool
	// NeedsContext fails each call on a thread with no context, as cuda.h allows,
	// except those that describe a device or set up a thread.
	NeedsContext bool
	// ReportDestroyedStreams reports any use of a destroyed stream, which can
	// crash a real driver, as [ErrDestroyedStream]. It implies UniqueStreamHandles.
	ReportDestroyedStreams bool
}

// Results that package cuda has no need to name.
const (
	errPeerUnsupported   cuda.Result = 217
	errOperatingSystem   cuda.Result = 304
	errContextDestroyed  cuda.Result = 709
	errAlreadyRegistered cuda.Result = 712
	errNotRegistered     cuda.Result = 713
	errCaptureMerge      cuda.Result = 902
	errCaptureUnmatched  cuda.Result = 903
)

// Driver is a simulated machine. It is safe for concurrent use.
type Driver struct {
	config Config
	hook   atomic.Pointer[func(method string)]

	mu       sync.Mutex // guards everything below, and all that it points to
	progress sync.Cond  // signalled when a blocked host wait may be able to end
	now      moment
	handles  uintptr // the last handle given out

	devices []*device
	threads map[uint64]thread // only those that differ from a new thread

	addresses addressSpace
	mappings  spans[*mapping]
	pages     map[cuda.MemHandle]*physical
	exported  map[string]*physical // by the text in their files

	streams     map[cuda.Stream]*stream
	idleHandles []cuda.Stream
	streamIDs   uint64               // the last one given out
	destroyed   map[cuda.Stream]bool // those whose use is reported
	patience    int                  // how many vain polls run all work; 0 means that none do
	lanes       int                  // how many were ever made
	gates       []*gate
	events      map[cuda.Event]*event

	captures []*capture
	graphs   map[cuda.Graph]*graph
	nodes    map[cuda.GraphNode]*node
	execs    map[cuda.GraphExec]*exec
	objects  map[cuda.UserObject]*userObject

	kernels   map[string]*kernelCode
	modules   map[cuda.Module]*module
	functions map[cuda.Function]function

	usage     Usage // the fields that are not the size of a table
	calls     map[string]int
	total     int
	lastBatch Batch
	failures  []Failure
	injected  int
	sticky    error
	reports   []error
	unlisted  int // reports past maxReports
}

var _ cuda.Driver = (*Driver)(nil)

// New returns a simulated machine. It needs no closing. It panics if
// [Config.NotReadyFrom] names another call than it may.
func New(c Config) *Driver {
	if !slices.Contains([]string{"", "MemCreate", "MemMap", "MemSetAccess"}, c.NotReadyFrom) {
		panic(fmt.Sprintf("sim: NotReadyFrom cannot be %q", c.NotReadyFrom))
	}
	c.Devices = cmp.Or(c.Devices, 1)
	c.Memory = cmp.Or(c.Memory, 141<<30)
	c.Version = cmp.Or(c.Version, 13000)
	c.AddressSpace = cmp.Or(c.AddressSpace, 128<<40)
	d := &Driver{
		config:    c,
		handles:   0x1000,
		addresses: newAddressSpace(c.Seed),
		threads:   map[uint64]thread{},
		pages:     map[cuda.MemHandle]*physical{},
		exported:  map[string]*physical{},
		destroyed: map[cuda.Stream]bool{},
		streams:   map[cuda.Stream]*stream{},
		events:    map[cuda.Event]*event{},
		graphs:    map[cuda.Graph]*graph{},
		nodes:     map[cuda.GraphNode]*node{},
		execs:     map[cuda.GraphExec]*exec{},
		objects:   map[cuda.UserObject]*userObject{},
		kernels:   builtInKernels(),
		modules:   map[cuda.Module]*module{},
		functions: map[cuda.Function]function{},
		calls:     map[string]int{},
	}
	d.progress.L = &d.mu
	for i := range c.Devices {
		dev := &device{id: cuda.Device(i), context: cuda.Context(d.newHandle()), perThread: map[uint64]*stream{}}
		dev.legacy = d.newStream(dev, cuda.StreamLegacy, false)
		d.devices = append(d.devices, dev)
	}
	return d
}

func (d *Driver) newHandle() uintptr {
	d.handles += 0x10
	return d.handles
}

// do makes one driver call: it runs the hook, counts the call, and then runs
// body under the lock, unless the call is to fail.
func (d *Driver) do(method string, body func() error) error {
	return d.doAnywhere(method, func() error {
		if d.config.NeedsContext && !survivesFault(method) && d.threads[threadID()].device == nil {
			return cuda.ErrInvalidContext
		}
		return body()
	})
}

// doAnywhere is do for a call that never needs a context.
func (d *Driver) doAnywhere(method string, body func() error) error {
	if hook := d.hook.Load(); hook != nil && *hook != nil {
		(*hook)(method)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.calls[method]++
	d.total++
	if err := d.failure(method); err != nil {
		return err
	}
	return body()
}

// get is do for a call with a result.
func get[T any](d *Driver, method string, body func() (T, error)) (result T, err error) {
	err = d.do(method, func() error {
		result, err = body()
		return err
	})
	return result, err
}

// getFrom is get for a call about one handle, which find resolves.
func getFrom[H, O, T any](d *Driver, method string, find func(H) (O, error), handle H, body func(O) (T, error)) (T, error) {
	return get(d, method, func() (none T, err error) {
		object, err := find(handle)
		if err != nil {
			return none, err
		}
		return body(object)
	})
}

// doTo is do for a call about one handle, which find resolves.
func doTo[H, O any](d *Driver, method string, find func(H) (O, error), handle H, body func(O) error) error {
	_, err := getFrom(d, method, find, handle, func(object O) (struct{}, error) { return struct{}{}, body(object) })
	return err
}

func lookUp[H comparable, O any](table map[H]O, handle H, missing cuda.Result) (O, error) {
	object, ok := table[handle]
	if !ok {
		return object, missing
	}
	return object, nil
}
