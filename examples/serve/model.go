package main

import (
	"math"
	"math/rand/v2"
	"unsafe"
)

const (
	vocabulary = 256 // a token is a byte
	floatSize  = 4
	pageTokens = 16
	maxPages   = 16
	maxTokens  = maxPages * pageTokens
)

// shape is the size of a decoder-only transformer whose heads are one channel wide.
type shape struct{ width, layers int }

// layerBytes is one layer's part of a page of the KV cache, which is laid out as
// [layer][token][key, value][channel].
func (sh shape) layerBytes() int64 { return int64(pageTokens * 2 * sh.width * floatSize) }
func (sh shape) pageBytes() int64  { return int64(sh.layers) * sh.layerBytes() }

// matrix is dense and row-major.
type matrix struct {
	rows, columns int
	values        []float32
}

func (m *matrix) row(i int) []float32 { return m.values[i*m.columns:][:m.columns] }

type layer struct{ qkv, mix, up, down *matrix }

// model is the weights on the host.
type model struct {
	embedding, head *matrix
	layers          []layer
}

// randomModel stands in for reading a checkpoint.
func randomModel(sh shape, number, version int) *model {
	random := rand.New(rand.NewPCG(uint64(version), uint64(number)))
	draw := func(rows, columns int, deviation float64) *matrix {
		m := &matrix{rows, columns, make([]float32, rows*columns)}
		for i := range m.values {
			m.values[i] = float32(random.NormFloat64() * deviation)
		}
		return m
	}
	weights := func(rows, columns int) *matrix { return draw(rows, columns, math.Sqrt(0.5/float64(rows))) }
	w := sh.width
	m := &model{embedding: draw(vocabulary, w, 1), head: weights(w, vocabulary)}
	for range sh.layers {
		m.layers = append(m.layers, layer{weights(w, 3*w), weights(w, w), weights(w, 4*w), weights(4*w, w)})
	}
	return m
}

// multiplied returns the matrices that the device needs.
func (m *model) multiplied() []*matrix {
	all := []*matrix{m.head}
	for _, l := range m.layers {
		all = append(all, l.qkv, l.mix, l.up, l.down)
	}
	return all
}

// cast views a slice's memory as another type.
func cast[To, From any](s []From) []To {
	size := uintptr(len(s)) * unsafe.Sizeof(*new(From))
	return unsafe.Slice((*To)(unsafe.Pointer(unsafe.SliceData(s))), size/unsafe.Sizeof(*new(To)))
}
