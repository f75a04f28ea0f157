// Package nodes finds out which memory a CUDA graph's nodes may touch.
//
// The driver does not lock graphs, so only the goroutine that adds nodes to a graph may use a
// [Reader] on it. Any goroutine may take a [Frontier].
package nodes

import (
	"encoding/binary"
	"errors"
	"slices"

	"github.com/google/btree"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/stream/timeline"
	"github.com/gpumem/gpumem/segments"
)

// Reach is the memory that a node may touch beyond the addresses that we can read from it.
type Reach uint8

// Each reach includes the one before.
const (
	Nothing Reach = iota
	// HostMemory is the reach of a host function, whose argument can lead to any host memory.
	HostMemory
	// AllMemory is the reach of a conditional node, whose body the driver does not show, and
	// of any kind of node that a later driver adds.
	AllMemory
)

const recentBits = 11

// Reader collects the possible addresses in the nodes of one graph.
type Reader struct {
	Device *timeline.Device
	// SeekNCCL makes it read kernels' names, which costs driver calls.
	SeekNCCL bool

	// Unread is the widest reach of the nodes that it could not read.
	Unread Reach
	// NCCL is the name of one of NCCL's kernels, if it has met any.
	NCCL string

	words     []cuda.DevicePtr // parameter values that could be addresses, and are not in indexed yet
	indexed   *btree.BTreeG[cuda.DevicePtr]
	recent    *[1 << recentBits]cuda.DevicePtr // some of the words so far, by their hash
	cursor    cuda.NodeCursor
	batch     []cuda.GraphNode
	arguments cuda.ArgumentReader
	params    []byte
}

// ReadAll reads a finished graph, and returns the words that could be addresses, in order.
func (r *Reader) ReadAll(graph cuda.Graph) ([]cuda.DevicePtr, error) {
	err := r.Device.Do(func() error { return r.graph(graph) })
	slices.Sort(r.words)
	return slices.Compact(r.words), err
}

// ReadNew reads the nodes that an open capture has gained since the last call. After an
// error, the next call goes on with those that are left.
func (r *Reader) ReadNew(at Frontier) error {
	if r.indexed == nil {
		const degree = 32
		r.indexed = btree.NewOrderedG[cuda.DevicePtr](degree)
	}
	err := r.Device.Do(func() (err error) {
		r.batch, err = r.cursor.Next(r.Device.Driver, at.graph, at.tips, r.batch)
		for err == nil && len(r.batch) > 0 {
			last := len(r.batch) - 1
			if err = r.node(r.batch[last]); err == nil {
				r.batch = r.batch[:last]
			}
		}
		return err
	})
	for _, word := range r.words {
		r.indexed.ReplaceOrInsert(word)
	}
	r.words = r.words[:0]
	return err
}

// Names reports whether any node that ReadNew has read contains an address in span.
func (r *Reader) Names(span segments.Span) (found bool) {
	r.indexed.AscendRange(span.Addr, span.End(), func(cuda.DevicePtr) bool {
		found = true
		return false
	})
	return found
}

func (r *Reader) graph(graph cuda.Graph) error {
	nodes, err := r.Device.Driver.GraphGetNodes(graph, nil)
	for i := 0; i < len(nodes) && err == nil; i++ {
		err = r.node(nodes[i])
	}
	return err
}

func (r *Reader) node(node cuda.GraphNode) error {
	driver := r.Device.Driver
	kind, err := driver.GraphNodeGetType(node)
	if err != nil {
		return err
	}
	switch kind {
	case cuda.NodeKernel:
		err = r.kernel(node)
	case cuda.NodeMemcpy:
		var dst, src cuda.DevicePtr
		dst, src, err = driver.GraphMemcpyNodeGetParams(node)
		r.words = append(r.words, dst, src)
	case cuda.NodeMemset:
		var dst cuda.DevicePtr
		dst, err = driver.GraphMemsetNodeGetParams(node)
		r.words = append(r.words, dst)
	case cuda.NodeBatchMemOp:
		var operands []cuda.DevicePtr
		if operands, err = driver.GraphBatchMemOpNodeGetParams(node, nil); errors.Is(err, cuda.ErrNotSupported) {
			r.Unread, err = AllMemory, nil
		}
		r.words = append(r.words, operands...)
	case cuda.NodeGraph:
		var child cuda.Graph
		if child, err = driver.GraphChildGraphNodeGetGraph(node); err == nil {
			err = r.graph(child)
		}
	case cuda.NodeHost:
		r.Unread = max(r.Unread, HostMemory)
	case cuda.NodeEmpty, cuda.NodeEventWait, cuda.NodeEventRecord, cuda.NodeSemaphoreSignal, cuda.NodeSemaphoreWait, cuda.NodeMemAlloc, cuda.NodeMemFree:
	default:
		r.Unread = AllMemory
	}
	return err
}

func (r *Reader) kernel(node cuda.GraphNode) (err error) {
	var seen bool
	if r.params, seen, err = r.arguments.Read(r.Device.Driver, node, r.params[:0]); err != nil {
		return err
	}
	if r.recent == nil {
		r.recent = new([1 << recentBits]cuda.DevicePtr)
	}
	// A packed struct, or two 32-bit parameters, can put an address at any multiple of 4.
	for rest := r.params; len(rest) >= 8; rest = rest[4:] {
		word := cuda.DevicePtr(binary.NativeEndian.Uint64(rest))
		if word < 1<<16 || word >= 1<<57 { // most are sizes, strides or zero
			continue
		}
		// Two 32-bit sizes side by side also look like an address, and each layer of a model
		// repeats them. Skip recent repeats, since sorting all the copies would take longer
		// than reading the graph.
		if recent := &r.recent[uint64(word)*0x9e3779b97f4a7c15>>(64-recentBits)]; *recent != word {
			*recent, r.words = word, append(r.words, word)
		}
	}
	if !r.SeekNCCL || r.NCCL != "" || seen {
		return nil
	}
	name, err := r.Device.Driver.GraphKernelNodeGetName(node)
	if isNCCL(name) {
		r.NCCL = name
	}
	return err
}
