package pickle

import (
	"bufio"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"unsafe"

	"github.com/gpumem/gpumem/snapshot/internal/limit"
)

// ErrCode is the error for a pickle that is more than data.
var ErrCode = errors.New("the pickle names a class or function, which a memory snapshot never does; nothing was run")

// decoder is pickle's stack machine. After its first error it does nothing.
type decoder struct {
	Document
	input

	stack []Value
	marks []int
	memo  []Value
	slab  []Value // room for the items of new containers
	// lists caches the items of recent lists by their hash, so that equal lists share one slice. PyTorch writes
	// out a whole stack in each event, so sharing saves most of the memory that a snapshot would take.
	lists map[Value][]Value
}

// Decode reads r to its end.
func Decode(r io.Reader) (*Document, error) {
	d := decoder{input: input{from: bufio.NewReaderSize(limit.FileBytes.Reader(r), int(limit.PickleString.Most))}, lists: map[Value][]Value{}}
	op, arg := d.instruction()
	switch {
	case op == 0 && errors.Is(d.err, limit.ErrTruncated):
		return nil, limit.ErrEmpty
	case d.err == nil && op != opProto:
		return nil, fmt.Errorf("%w: it is not a pickle of protocol 2 or later", limit.ErrWrongKind)
	}
	for d.err == nil && op != opStop {
		d.step(op, arg)
		d.getRun()
		op, arg = d.instruction()
	}
	if len(d.stack) != 1 || len(d.marks) != 0 {
		d.damaged("it does not end with one value")
	}
	d.checkEnd()
	if d.err != nil {
		return nil, d.err
	}
	doc := d.Document
	doc.Root, doc.Bytes = d.stack[0], d.before+int64(d.taken)
	return &doc, nil
}

func (d *decoder) step(op byte, arg int64) {
	switch op {
	case opBinGet, opLongBinGet:
		d.get(arg)
	case opMemoize:
		d.put(int64(len(d.memo)))
	case opBinPut, opLongBinPut:
		d.put(arg)
	case opBinInt, opBinInt1, opBinInt2:
		d.push(value(Int, int64(int32(arg))))
	case opLong1:
		d.push(long(d.take(int(arg))))
	case opBinFloat:
		d.push(value(Other, 0))
	case opNone:
		d.push(value(None, 0))
	case opNewTrue, opNewFalse:
		d.push(value(Bool, int64(opNewFalse-op)))
	case opShortBinUnicode, opBinUnicode:
		d.pushString(arg)
	case opEmptyDict:
		d.push(d.newContainer(Dict))
	case opEmptyList, opEmptyTuple:
		d.push(d.newContainer(List))
	case opMark:
		d.marks = append(d.marks, len(d.stack))
		d.fail(limit.PickleDepth.Check(int64(len(d.marks))))
	case opAppend:
		d.extend(List, len(d.stack)-1)
	case opAppends:
		d.extend(List, d.popMark())
	case opSetItem:
		d.extend(Dict, len(d.stack)-2)
	case opSetItems:
		d.extend(Dict, d.popMark())
	case opTuple1, opTuple2, opTuple3:
		d.tuple(len(d.stack) - 1 - int(op-opTuple1))
	case opTuple:
		d.tuple(d.popMark())
	case opFrame: // only a hint for buffering
	case opProto:
		if arg < 2 || arg > 5 {
			d.fail(fmt.Errorf("%w: pickle protocol %d is not one of 2 to 5", limit.ErrWrongKind, arg))
		}
	default:
		if strings.IndexByte(codeOpcodes, op) >= 0 {
			d.fail(ErrCode)
		}
		d.damaged(fmt.Sprintf("opcode %#02x makes no dict, list, tuple, string or number", op))
	}
}

// long decodes an integer in two's complement.
func long(b []byte) Value {
	if len(b) <= 8 {
		unused := 64 - 8*len(b)
		n := littleEndian(b) << unused >> unused
		if v := value(Int, n); v.Int() == n {
			return v
		}
	}
	return value(Other, 0)
}

func (d *decoder) push(v Value) {
	d.stack = append(d.stack, v)
	d.Size++
	if d.Size > limit.PickleValues.Most || int64(len(d.stack)) > limit.PickleStack.Most {
		d.fail(cmp.Or(limit.PickleValues.Check(d.Size), limit.PickleStack.Check(int64(len(d.stack)))))
	}
}

func (d *decoder) get(index int64) {
	if index >= int64(len(d.memo)) || d.memo[index].Kind() == Missing {
		d.damaged("it refers to a value that it has not defined")
		return
	}
	d.push(d.memo[index])
}

// getRun is a fast path for a run of references to the memo, which make up most of a snapshot. It does what
// step would do, but keeps its state in local variables. It stops at any other instruction.
func (d *decoder) getRun() {
	next, stack, memo := d.buffered[d.taken:], d.stack, d.memo
	for len(next) >= 5 && len(stack) < cap(stack) {
		index, size := uint32(next[1]), 2
		if next[0] == opLongBinGet {
			index, size = binary.LittleEndian.Uint32(next[1:]), 5
		} else if next[0] != opBinGet {
			break
		}
		if int64(index) >= int64(len(memo)) || memo[index].Kind() == Missing {
			break
		}
		stack, next = append(stack, memo[index]), next[size:]
	}
	d.Size += int64(len(stack) - len(d.stack))
	d.stack, d.taken = d.stack[:len(stack)], len(d.buffered)-len(next)
}

func (d *decoder) put(index int64) {
	// Picklers number the memo densely, so it never outgrows the values.
	if len(d.stack) == 0 || index > d.Size+255 {
		d.damaged("it memoizes a value that is not there")
		return
	}
	if missing := int(index) + 1 - len(d.memo); missing > 0 {
		if d.memo = d.grown(d.memo, missing); d.err != nil {
			return
		}
		d.memo = d.memo[:index+1]
	}
	d.memo[index] = d.stack[len(d.stack)-1]
}

// admit counts memory that is about to be allocated, and reports whether the limits allow it.
func (d *decoder) admit(bytes int) bool {
	d.Allocated += int64(bytes)
	d.fail(cmp.Or(limit.PickleGrowth.CheckGrowth(d.Allocated, d.before+int64(d.taken)), limit.PickleDecoded.Check(d.Allocated)))
	return d.err == nil
}

const valueBytes = int(unsafe.Sizeof(Value(0)))

// grown returns s with room for n more values, or unchanged if a limit forbids that. It doubles the size, and
// so copies a large slice far less often than append would.
func (d *decoder) grown(s []Value, n int) []Value {
	size := len(s) + max(n, len(s))
	if len(s)+n <= cap(s) || !d.admit(size*valueBytes) {
		return s
	}
	return append(make([]Value, 0, size), s...)
}

func (d *decoder) pushString(size int64) {
	if d.fail(limit.PickleString.Check(size)); d.err != nil {
		return
	}
	if n := len(d.text); n == 0 || len(d.text[n-1])+int(size) > textPiece {
		d.admit(textPiece)
		d.text = append(d.text, make([]byte, 0, textPiece))
	}
	last := len(d.text) - 1
	d.push(value(String, (int64(last)<<textBits|int64(len(d.text[last])))<<textBits|size))
	d.text[last] = append(d.text[last], d.take(int(size))...)
}

func (d *decoder) newContainer(kind Kind) Value {
	if d.Containers%chunkSize == 0 {
		d.admit(int(unsafe.Sizeof(*d.chunks[0])))
		d.chunks = append(d.chunks, new([chunkSize]container))
	}
	d.Containers++
	return value(kind, d.Containers-1)
}

// popMark returns the stack's height at the last mark, or -1.
func (d *decoder) popMark() int {
	if len(d.marks) == 0 {
		return -1
	}
	height := d.marks[len(d.marks)-1]
	d.marks = d.marks[:len(d.marks)-1]
	return height
}

// extend moves stack[from:] into the container below it.
func (d *decoder) extend(kind Kind, from int) {
	if from < 1 || from > len(d.stack) || d.stack[from-1].Kind() != kind || kind == Dict && (len(d.stack)-from)%2 != 0 {
		d.damaged("it adds items to something that cannot hold them")
		return
	}
	d.move(d.stack[from-1], from)
}

// tuple replaces stack[from:] with a tuple of it.
func (d *decoder) tuple(from int) {
	if from < 0 || from > len(d.stack) {
		d.damaged("a tuple lacks its items")
		return
	}
	tuple := d.newContainer(List)
	d.move(tuple, from)
	d.push(tuple)
}

func (d *decoder) move(into Value, from int) {
	c, items := d.container(into), d.stack[from:]
	for _, v := range items {
		if v.Kind() >= List {
			c.depth = max(c.depth, d.container(v).depth+1)
		}
	}
	d.fail(limit.PickleDepth.Check(c.depth + 1))
	d.fail(limit.PickleValues.Check(d.Size))
	if d.fail(limit.PickleItems.Check(int64(len(c.items) + len(items)))); d.err != nil {
		return
	}
	const leastShared = 4 // a shorter list is not worth the search
	switch {
	case c.items != nil:
		if c.items = d.grown(c.items, len(items)); d.err == nil {
			c.items = append(c.items, items...)
		}
	case into.Kind() == List && len(items) >= leastShared:
		c.items = d.shared(items)
	default:
		c.items = d.stored(items)
	}
	d.stack = d.stack[:from]
}

// stored returns a copy of items in the slab. The copy has no spare capacity, so appending to it cannot
// overwrite its neighbour.
func (d *decoder) stored(items []Value) (kept []Value) {
	if len(d.slab) < len(items) {
		d.slab = make([]Value, max(len(items), 1<<15))
		d.admit(len(d.slab) * valueBytes)
	}
	kept, d.slab = d.slab[:0:len(items)], d.slab[len(items):]
	return append(kept, items...)
}

// shared is like stored, but returns an earlier copy of the same items if it finds one.
func (d *decoder) shared(items []Value) []Value {
	const mostLists, prime = 1 << 16, 1099511628211
	var hash Value
	for _, v := range items {
		hash = hash*prime + v
	}
	if !slices.Equal(d.lists[hash], items) {
		if len(d.lists) == mostLists {
			clear(d.lists)
		}
		d.lists[hash] = d.stored(items)
	}
	return d.lists[hash]
}
