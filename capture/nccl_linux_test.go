//go:build amd64 || arm64

package capture_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/ebitengine/purego"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
)

// Values and signatures of nccl.h.
const (
	ncclSum                 = 0
	ncclUint32              = 3
	ncclScalarHostImmediate = 1
)

// A communicator has one rank.
type communicator struct {
	raw               uintptr
	GetErrorString    func(result int32) string
	CommInitAll       func(comm *uintptr, devices int32, list *int32) int32
	CommDestroy       func(comm uintptr) int32
	RedOpCreatePreMul func(op *int32, scalar *uint32, dataType, residence int32, comm uintptr) int32
	AllReduce         func(send, receive cuda.DevicePtr, count uintptr, dataType, op int32, comm uintptr, s cuda.Stream) int32
}

func (c *communicator) check(result int32) error {
	if result == 0 {
		return nil
	}
	return fmt.Errorf("NCCL: %s", c.GetErrorString(result))
}

func (r *rig) communicator() *communicator {
	lib, err := purego.Dlopen("libnccl.so.2", purego.RTLD_NOW|purego.RTLD_LOCAL)
	r.Must(err)
	c := new(communicator)
	purego.RegisterLibFunc(&c.GetErrorString, lib, "ncclGetErrorString")
	purego.RegisterLibFunc(&c.CommInitAll, lib, "ncclCommInitAll")
	purego.RegisterLibFunc(&c.CommDestroy, lib, "ncclCommDestroy")
	purego.RegisterLibFunc(&c.RedOpCreatePreMul, lib, "ncclRedOpCreatePreMulSum")
	purego.RegisterLibFunc(&c.AllReduce, lib, "ncclAllReduce")
	r.do(r.s, func(cuda.Stream) error { return c.check(c.CommInitAll(&c.raw, 1, nil)) })
	r.cleanUp(func() error { return c.check(c.CommDestroy(c.raw)) })
	return c
}

func TestNCCLCollective(t *testing.T) {
	t.Setenv("NCCL_GRAPH_REGISTER", "0")
	// One rank talks only to itself.
	t.Setenv("NCCL_SOCKET_IFNAME", "lo")
	t.Setenv("NCCL_IB_DISABLE", "1")
	t.Setenv("NCCL_RAS_ENABLE", "0")
	each(t, onGPU, func(r *rig) {
		const count = 5 * MiB
		input, want := make([]uint32, count), make([]uint32, count)
		for i := range uint32(count) {
			input[i], want[i] = i, 3*(i+1)
		}
		in, c := upload(r, input), r.communicator()
		// On one rank a plain sum is a copy, but a scaled one runs a kernel of NCCL's.
		var tripledSum int32
		r.do(r.s, func(cuda.Stream) error {
			return c.check(c.RedOpCreatePreMul(&tripledSum, new(uint32(3)), ncclUint32, ncclScalarHostImmediate, c.raw))
		})
		allReduce := func(src alloc.Buffer, op int32) alloc.Buffer {
			dst := r.Alloc(r.s, src.Size())
			from, to := r.On(r.s, src), r.On(r.s, dst)
			r.do(r.s, func(raw cuda.Stream) error { return c.check(c.AllReduce(from, to, count, ncclUint32, op, c.raw, raw)) })
			r.Free(src)
			return dst
		}
		var out alloc.Buffer
		forward := func(*capture.Scope) { out = allReduce(allReduce(r.step(r.s, in, 64*MiB), tripledSum), ncclSum) }
		forward(nil) // loads the kernels
		g, other := r.capture(forward), r.hungry(r.s, r.pool, 128*MiB)
		verify := func(when string) {
			r.Fill(r.s, out, junk)
			r.launch(r.s, g, other)
			equal(r, "the result is right "+when, slices.Equal(download[uint32](r, out), want), true)
		}
		verify("at first")
		r.sleep(alloc.DiscardContents)
		r.filled(r.s, 256*MiB, junk) // takes the pages that the pool had
		r.Must(r.pool.Wake())
		verify("after sleep")
	})
}
