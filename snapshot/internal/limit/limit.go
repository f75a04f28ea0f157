// Package limit holds the bounds on snapshot files that docs/formats.md lists,
// and the errors that every reader shares.
package limit

import (
	"errors"
	"fmt"
	"io"

	"github.com/dustin/go-humanize"
)

// The ways in which a file can be refused.
var (
	ErrEmpty     = errors.New("the file is empty")
	ErrTruncated = errors.New("the file is truncated")
	ErrWrongKind = errors.New("not a memory snapshot")
	ErrTooLarge  = errors.New("the file is past a limit")
)

// Limit is the most that a file may have of something.
type Limit struct {
	Most int64
	Of   string
}

// The limits. They are variables so that tests can reach them with small files.
var (
	FileBytes  = Limit{2 << 30, "bytes, once decompressed"}
	StackDepth = Limit{1 << 14, "frames in one stack"}
	Frames     = Limit{1 << 24, "frames in distinct stacks"}
	// Decoded bounds the memory that a file's records take once read.
	Decoded = Limit{768 << 20, "bytes of records, once decoded"}

	JSONGrowth = Limit{3, "times its own size in records, once decoded"}
	JSONBytes  = Limit{1 << 30, "bytes of JSON"}
	JSONValues = Limit{1 << 26, "JSON values"}

	PickleGrowth = Limit{12, "times its own size in values, once decoded"}
	// PickleDecoded bounds all that reading a pickle allocates: the pickle's values, and the records, stacks and
	// text that are made from them. It must stay large enough for every file that an earlier release could write
	// and open.
	PickleDecoded = Limit{6 << 30, "bytes of values and records, once decoded"}
	PickleValues  = Limit{1 << 28, "pickled values"}
	PickleItems   = Limit{1 << 25, "values in one list or dict"}
	PickleStack   = Limit{1 << 22, "values waiting for their container"}
	PickleDepth   = Limit{64, "levels of nesting"}
	PickleString  = Limit{1 << 20, "bytes in one string"}
	Expansion     = Limit{64, "times its own size, once shared references are followed"}
)

// Check returns an ErrTooLarge that names the limit if n is past it.
func (l Limit) Check(n int64) error {
	if n <= l.Most {
		return nil
	}
	return l.exceeded()
}

// smallFile is the decoded size up to which no file is refused for its growth.
const smallFile = 16 << 20

// CheckGrowth checks the ratio of the decoded size to the bytes read so far. Real records take many bytes in a
// file, so this refuses a file of empty records long before it has filled memory.
func (l Limit) CheckGrowth(decoded, bytesRead int64) error {
	if decoded > smallFile+l.Most*bytesRead {
		return l.exceeded()
	}
	return nil
}

func (l Limit) exceeded() error {
	return fmt.Errorf("%w: it has more than %s %s", ErrTooLarge, humanize.Comma(l.Most), l.Of)
}

// Reader returns a reader of r that fails past l bytes, and reports a
// compressed stream that ends early as ErrTruncated.
func (l Limit) Reader(r io.Reader) io.Reader { return &reader{from: r, limit: l} }

type reader struct {
	from  io.Reader
	limit Limit
	read  int64
}

func (r *reader) Read(p []byte) (int, error) {
	n, err := r.from.Read(p)
	r.read += int64(n)
	if tooLarge := r.limit.Check(r.read); tooLarge != nil {
		return 0, tooLarge
	}
	if errors.Is(err, io.ErrUnexpectedEOF) {
		err = ErrTruncated
	}
	return n, err
}
