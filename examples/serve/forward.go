package main

import (
	"cmp"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/transfer"
)

// scratch supplies the activations. It is an interface only so that the benchmark
// can put CUDA's own allocators in its place.
type scratch interface {
	alloc(s alloc.Stream, raw cuda.Stream, size int64) (cuda.DevicePtr, error)
	free(s alloc.Stream, raw cuda.Stream, p cuda.DevicePtr) error
}

// cachedScratch draws on the graph's pool during a capture or lent work, and else on the stream's cache.
type cachedScratch struct{}

func (cachedScratch) alloc(s alloc.Stream, _ cuda.Stream, size int64) (cuda.DevicePtr, error) {
	b, err := s.Alloc(size)
	if err != nil {
		return 0, err
	}
	return b.On(s)
}

func (cachedScratch) free(s alloc.Stream, _ cuda.Stream, p cuda.DevicePtr) error {
	return s.Allocator().FreeAddress(p)
}

// forward queues the model over the first rows of the lane's input. The same code
// serves eagerly and in a capture.
func (l *lane) forward(s alloc.Stream, rows int) error {
	inputBytes, logitBytes := l.ioBytes(rows)
	if _, err := transfer.Batch(s, transfer.Parts(l.input, l.hostInput, []transfer.Span{{Size: inputBytes}})); err != nil {
		return err
	}
	err := s.Do(func(raw cuda.Stream) error {
		p := pass{lane: l, s: s, raw: raw, rows: rows}
		p.model()
		return p.err
	})
	if err != nil {
		return err
	}
	_, err = transfer.Batch(s, transfer.Parts(l.hostLogits, l.logits, []transfer.Span{{Size: logitBytes}}))
	return err
}

// pass queues kernels until its first error. It frees its activations regardless.
type pass struct {
	lane *lane
	s    alloc.Stream
	raw  cuda.Stream
	rows int
	err  error
}

func (p *pass) model() {
	l := p.lane
	p.err = l.blas.SetStream(p.raw)
	if workspace := p.on(l.workspace); p.err == nil {
		p.err = l.blas.SetWorkspace(workspace, workspaceBytes)
	}
	step := p.on(l.input)
	x := step.Add(stepBytes)
	for i, layer := range l.model.layers {
		qkv := p.activations(3 * l.width)
		p.multiply(x, layer.qkv, 0, qkv)
		attended := p.activations(l.width)
		p.launch(l.kernels.attend, l.width, uint64(attended), uint64(qkv), uint64(step), uint64(int64(i)*l.layerBytes()))
		p.free(qkv)
		p.multiply(attended, layer.mix, 1, x)
		p.free(attended)

		hidden := p.activations(4 * l.width)
		p.multiply(x, layer.up, 0, hidden)
		p.launch(l.kernels.relu, 4*l.width, uint64(hidden))
		p.multiply(hidden, layer.down, 1, x)
		p.free(hidden)
	}
	p.multiply(x, l.model.head, 0, p.on(l.logits))
}

func (p *pass) on(b alloc.Buffer) (address cuda.DevicePtr) {
	if p.err == nil {
		address, p.err = b.On(p.s)
	}
	return address
}

func (p *pass) activations(columns int) (address cuda.DevicePtr) {
	if p.err == nil {
		address, p.err = p.lane.scratch.alloc(p.s, p.raw, int64(p.rows*columns*floatSize))
	}
	return address
}

func (p *pass) free(address cuda.DevicePtr) {
	if address != 0 {
		p.err = cmp.Or(p.err, p.lane.scratch.free(p.s, p.raw, address))
	}
}

// multiply queues out = in·m + keep·out.
func (p *pass) multiply(in cuda.DevicePtr, m *matrix, keep float32, out cuda.DevicePtr) {
	if weights := p.on(p.lane.weights[m]); p.err == nil {
		p.err = p.lane.blas.Sgemm(p.rows, m.columns, m.rows, 1, in, weights, keep, out)
	}
}

func (p *pass) launch(f cuda.Function, columns int, args ...uint64) {
	if p.err == nil {
		p.err = p.lane.kernels.launch(f, p.raw, p.rows, columns, args...)
	}
}
