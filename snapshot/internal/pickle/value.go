package pickle

// Kind is the type of a Value.
type Kind uint8

// The kinds of value.
const (
	// Missing is the kind of the zero Value, which no pickle holds.
	Missing Kind = iota
	None
	Bool
	Int
	// Other is a float, or an integer of more than 60 bits. Its value is not kept.
	Other
	String
	// List is a list or a tuple.
	List
	Dict
)

func (k Kind) String() string {
	return [...]string{"missing", "None", "a boolean", "an integer", "a float or a huge integer", "a string", "a list", "a dict"}[k]
}

// Value is a kind in the low bits and, above them, a number or an index into a
// Document. It has no pointer for the collector to follow. Two references to one
// object are equal.
type Value int64

const kindBits = 3

func value(kind Kind, n int64) Value { return Value(n<<kindBits | int64(kind)) }

// Kind returns the value's type.
func (v Value) Kind() Kind { return Kind(v & (1<<kindBits - 1)) }

// Int returns the value of an Int, 0 or 1 for a Bool, or a container's number.
func (v Value) Int() int64 { return int64(v >> kindBits) }

// Document is a decoded pickle. Containers may be shared, and may hold
// themselves, so whoever walks one must bound the walk.
type Document struct {
	Root Value
	// Size is the number of values in the pickle, and Bytes is the pickle's length.
	Size, Bytes int64
	// Containers is the number of lists and dicts. Int numbers them from 0.
	Containers int64
	// Allocated is the bytes that decoding has taken, garbage included.
	Allocated int64

	chunks []*[chunkSize]container // in chunks, so that growing copies no container
	text   [][]byte                // in pieces, so that growing copies no text
}

const chunkSize = 1 << 10

// A String's number packs three fields: the index of its piece of text, its start and its length. The last two
// take textBits each.
const (
	textBits  = 21
	textPiece = 1 << 20 // the longest string fits
)

type container struct {
	items []Value
	depth int64 // the levels of containers below it
}

func (d *Document) container(v Value) *container {
	return &d.chunks[v.Int()/chunkSize][v.Int()%chunkSize]
}

// Items returns the elements of a List, or a Dict's keys and values in turn.
func (d *Document) Items(v Value) []Value { return d.container(v).items }

// Text returns the bytes of a String.
func (d *Document) Text(v Value) []byte {
	const mask = 1<<textBits - 1
	n := v.Int()
	return d.text[n>>(2*textBits)][n>>textBits&mask:][:n&mask]
}
