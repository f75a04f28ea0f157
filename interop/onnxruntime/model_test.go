//go:build linux && cgo

package onnxruntime

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
)

// This file writes an ONNX model. The numbers are those of the fields in onnx.proto.

const (
	width  = 64
	layers = 3
)

func field(number protowire.Number, parts ...[]byte) []byte {
	return protowire.AppendBytes(protowire.AppendTag(nil, number, protowire.BytesType), slices.Concat(parts...))
}

func text(number protowire.Number, s string) []byte { return field(number, []byte(s)) }

func integer(number protowire.Number, n int) []byte {
	return protowire.AppendVarint(protowire.AppendTag(nil, number, protowire.VarintType), uint64(n))
}

func randomValues(random *rand.Rand, n int) []float32 {
	values := make([]float32, n)
	for i := range values {
		values[i] = float32(random.NormFloat64() / math.Sqrt(width))
	}
	return values
}

// graphWriter builds a GraphProto. Its methods return the name of what they add.
type graphWriter struct {
	graph  []byte
	random *rand.Rand
}

const float32Type = 1

func (w *graphWriter) add(number protowire.Number, nameField protowire.Number, parts ...[]byte) string {
	name := fmt.Sprint("v", len(w.graph))
	w.graph = append(w.graph, field(number, append(parts, text(nameField, name))...)...)
	return name
}

func (w *graphWriter) weight(shape ...int) string {
	parts, count := [][]byte{integer(2, float32Type)}, 1
	for _, n := range shape {
		parts, count = append(parts, integer(1, n)), count*n
	}
	data, _ := binary.Append(nil, binary.LittleEndian, randomValues(w.random, count))
	return w.add(5, 8, append(parts, field(9, data))...)
}

func (w *graphWriter) node(operator string, inputs ...string) string {
	parts := [][]byte{text(4, operator)}
	for _, input := range inputs {
		parts = append(parts, text(1, input))
	}
	return w.add(1, 2, parts...)
}

// encoder returns a transformer encoder with random weights, from "x" to output. Both
// have a row for each of any number of tokens.
func encoder() (model []byte, output string) {
	w, x := &graphWriter{random: rand.New(rand.NewPCG(1, 2))}, "x"
	dense := func(x string, in, out int) string {
		return w.node("Add", w.node("MatMul", x, w.weight(in, out)), w.weight(out))
	}
	addAndNorm := func(x, y string) string {
		return w.node("LayerNormalization", w.node("Add", x, y), w.weight(width), w.weight(width))
	}
	for range layers {
		scores := w.node("MatMul", dense(x, width, width), w.node("Transpose", dense(x, width, width)))
		x = addAndNorm(x, w.node("MatMul", w.node("Softmax", scores), dense(x, width, width)))
		x = addAndNorm(x, dense(w.node("Relu", dense(x, width, 4*width)), 4*width, width))
	}
	rows := field(2, field(1, integer(1, float32Type), field(2, field(1, text(2, "tokens")), field(1, integer(1, width)))))
	graph := field(7, w.graph, text(2, "encoder"), field(11, text(1, "x"), rows), field(12, text(1, x), rows))
	const irVersion, opset = 8, 17
	return slices.Concat(integer(1, irVersion), field(8, integer(2, opset)), graph), x
}
