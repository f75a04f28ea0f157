package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"unsafe"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/transfer"
)

// batchSizes are the rows of each graph. A step is padded to the next one.
var batchSizes = []int{1, 2, 4, 8, maxBatch}

const (
	maxBatch       = 16
	workspaceBytes = 4 << 20
	// stepBytes is the room for a step, rounded up so that what follows is aligned.
	stepBytes = int64(unsafe.Sizeof(step{})+255) &^ 255
)

// step tells the kernels what changes between launches of a graph.
type step struct {
	past, count uint32 // the tokens that are cached, and those that are new
	pages       [maxPages]cuda.DevicePtr
}

// lane runs one step at a time. A graph has fixed addresses and the launches from
// one pool are ordered on the device, so steps overlap only if each has buffers and
// a pool of its own. Within a lane, the graphs of all batch sizes share their scratch
// with each other and with longer prompts, which run eagerly.
type lane struct {
	*engine
	blas      blas
	workspace alloc.Buffer
	// input is a step followed by a row of embeddings for each token.
	input, logits         alloc.Buffer
	hostInput, hostLogits alloc.Pinned
	pool                  *capture.Pool
	graphs                []*capture.Graph // by batchSizes
}

// ioBytes returns the sizes of the input and of the logits for so many rows.
func (l *lane) ioBytes(rows int) (input, logits int64) {
	return stepBytes + int64(rows*l.width*floatSize), int64(rows * vocabulary * floatSize)
}

func (l *lane) open(ctx context.Context, s alloc.Stream) error {
	a := s.Allocator()
	inputBytes, logitBytes := l.ioBytes(maxTokens)
	var errs [5]error
	l.workspace, errs[0] = s.Alloc(workspaceBytes)
	l.input, errs[1] = s.Alloc(inputBytes)
	l.logits, errs[2] = s.Alloc(logitBytes)
	l.hostInput, errs[3] = a.AllocPinned(inputBytes)
	l.hostLogits, errs[4] = a.AllocPinned(logitBytes)
	l.onClose(func() error { // freeing a zero buffer does nothing
		return errors.Join(l.workspace.Free(), l.input.Free(), l.logits.Free(), l.hostInput.Free(), l.hostLogits.Free())
	})
	if err := errors.Join(errs[:]...); err != nil {
		return err
	}
	err := a.Do(func() (err error) {
		if l.blas, err = l.openBLAS(); err == nil {
			l.onClose(func() error { return a.Do(l.blas.Close) })
		}
		return err
	})
	if err != nil || l.eager {
		return err
	}
	return l.capture(ctx, s)
}

// capture makes a graph for each batch size.
func (l *lane) capture(ctx context.Context, s alloc.Stream) (err error) {
	if l.pool, err = capture.NewPool(s.Allocator(), "graphs"); err != nil {
		return err
	}
	l.onClose(l.pool.Close)
	l.sleepers = append(l.sleepers, sleeper{l.pool, alloc.DiscardContents})
	for _, rows := range batchSizes {
		g, err := capture.Run(ctx, s, l.pool, func(c *capture.Scope) error {
			return errors.Join(c.SetName(fmt.Sprintf("batch of %d", rows)), l.forward(s, rows))
		})
		if err != nil {
			return err
		}
		l.onClose(g.Close)
		l.graphs = append(l.graphs, g)
	}
	return nil
}

// warmUp runs the longest prompt, so that the budget sees the most that the lane needs.
func (l *lane) warmUp(s alloc.Stream, kv *kvStore) error {
	var cache kvCache
	err := cache.makeRoom(s, kv, maxTokens)
	if err == nil {
		_, err = l.run(s, &cache, make([]byte, maxTokens))
	}
	return errors.Join(err, cache.drop(kv))
}

// run appends tokens to a cache that has room for them, and returns the logits after the last.
func (l *lane) run(s alloc.Stream, cache *kvCache, tokens []byte) ([]float32, error) {
	if err := l.fillInput(s, cache, tokens); err != nil {
		return nil, err
	}
	var err error
	switch i, _ := slices.BinarySearch(batchSizes, len(tokens)); {
	case l.eager:
		err = l.forward(s, len(tokens))
	case i == len(batchSizes): // a prompt borrows the graphs' scratch, since none of them runs meanwhile
		err = l.pool.Lend(s, func(*capture.Lent) error { return l.forward(s, len(tokens)) })
	default:
		err = l.graphs[i].Launch(s)
	}
	// The wait is not cancellable, since the next step rewrites the pinned buffers.
	if err := errors.Join(err, s.Sync(context.Background())); err != nil {
		return nil, err
	}
	cache.tokens += len(tokens)
	output, err := transfer.Elements[float32](l.hostLogits)
	if err != nil {
		return nil, err
	}
	logits := matrix{maxTokens, vocabulary, output}
	return slices.Clone(logits.row(len(tokens) - 1)), nil
}

func (l *lane) fillInput(s alloc.Stream, cache *kvCache, tokens []byte) error {
	input, err := l.hostInput.Bytes()
	if err != nil {
		return err
	}
	st := &cast[step](input)[0]
	st.past, st.count = uint32(cache.tokens), uint32(len(tokens))
	for i, page := range cache.pages {
		// The graph cannot know of these pages, so On notes their use by this launch.
		if st.pages[i], err = page.On(s); err != nil {
			return err
		}
	}
	rows := matrix{maxTokens, l.width, cast[float32](input[stepBytes:])}
	for i, token := range tokens {
		copy(rows.row(i), l.model.embedding.row(int(token)))
	}
	clear(rows.values[len(tokens)*l.width : max(len(tokens), maxBatch)*l.width])
	return nil
}
