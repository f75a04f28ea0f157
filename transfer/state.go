package transfer

import (
	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/pinned"
)

// state is what the package keeps for each allocator.
type state struct {
	kernel   kernel
	backlogs backlogs
}

type stateKey struct{}

func stateOf(s alloc.Stream) (*state, error) {
	a := s.Allocator()
	attached, err := (*core.Allocator)(a).Attach(stateKey{}, func() core.Attachment { return &state{kernel: kernel{owner: a}} })
	if err != nil {
		return nil, err
	}
	return attached.(*state), nil
}

// Detach implements [core.Attachment].
func (st *state) Detach() error { return st.kernel.unload() }

// allocPinned returns a new pinned buffer and its memory.
func allocPinned(s alloc.Stream, size int64) (alloc.Pinned, []byte, error) {
	p, err := s.Allocator().AllocPinned(size)
	return p, pinned.Buffer(p).Bytes(), err
}
