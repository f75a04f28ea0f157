package trace

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// newestVersion is the format's version, and versionWord begins the line that gives
// a file's. Each version only adds operations, so one reader serves them all.
const (
	newestVersion = 2
	versionWord   = "version"
)

// The ways in which a file as a whole is refused, besides [ErrTooLarge].
var (
	ErrEmpty     = errors.New("the trace is empty")
	ErrTruncated = errors.New("the trace is truncated")
	// ErrSnapshot is for a file that starts as a snapshot does. See [FromSnapshot].
	ErrSnapshot = errors.New("the file is JSON or a pickle, not a trace")
)

var errUnknown = errors.New("unknown operation")

// Open reads the named file as [Read] does, but is quicker to refuse one that is too large.
func Open(path string) (*Trace, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }() // it was only read
	t, err := read(file, func() error {
		if info, err := file.Stat(); err == nil && info.Mode().IsRegular() {
			return measure(io.NewSectionReader(file, 0, info.Size()))
		}
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return t, nil
}

// Read reads a trace, gzipped or not. A bad line gives a [*LineError].
func Read(r io.Reader) (*Trace, error) { return read(r, nil) }

// read calls lookAhead, if there is one, once the trace proves long.
func read(r io.Reader, lookAhead func() error) (*Trace, error) {
	text, err := decode(r)
	var t *Trace
	if err == nil {
		t, err = parse(text, lookAhead)
	}
	if errors.Is(err, io.ErrUnexpectedEOF) {
		err = ErrTruncated
	}
	return t, err
}

// decode undoes compression and byte order marks.
func decode(r io.Reader) (io.Reader, error) {
	raw := bufio.NewReader(r)
	start, err := raw.Peek(2)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	if r = raw; string(start) == "\x1f\x8b" {
		if r, err = gzip.NewReader(raw); err != nil {
			return nil, err
		}
	}
	return transform.NewReader(r, unicode.BOMOverride(transform.Nop)), nil
}

// measure checks a file's length alone, which unlike parsing takes no memory. It
// leaves every other fault to parse.
func measure(r io.Reader) error {
	text, err := decode(r)
	chunk := make([]byte, 1<<16)
	for lines, size := 0, 0; err == nil; {
		var n int
		n, err = text.Read(chunk)
		lines, size = lines+bytes.Count(chunk[:n], []byte("\n")), size+n
		if err := checkLength(lines, size); err != nil {
			return err
		}
	}
	return nil
}

func checkLength(lines, size int) error {
	switch {
	case lines > maxLines:
		return tooLarge(maxLines, "lines")
	case size > maxBytes:
		return tooLarge(maxBytes, "bytes, once decompressed")
	}
	return nil
}

func parse(text io.Reader, lookAhead func() error) (*Trace, error) {
	const pickleMagic, long = 0x80, 4 << 20
	in, b, size := bufio.NewReaderSize(text, maxLineBytes+1), newBuilder(), 0
	for number := 1; ; number++ {
		row, err := in.ReadSlice('\n')
		size += len(row)
		first, trimmed := len(b.trace.ops) == 0, bytes.TrimSpace(row)
		switch {
		case first && len(trimmed) > 0 && (trimmed[0] == '{' || trimmed[0] == pickleMagic):
			return nil, ErrSnapshot
		case bytes.IndexByte(trimmed, '\r') >= 0:
			return nil, &LineError{Line: number, Err: errors.New("it has a carriage return with no line feed: end lines with LF or CRLF")}
		case errors.Is(err, bufio.ErrBufferFull):
			return nil, &LineError{Line: number, Err: tooLarge(maxLineBytes, "bytes in one line")}
		case err != nil && !errors.Is(err, io.EOF):
			return nil, err
		case len(row) == 0 && first:
			return nil, ErrEmpty
		case len(row) == 0:
			return b.finish()
		case size > long && lookAhead != nil:
			err, lookAhead = lookAhead(), nil
		default:
			err = checkLength(number, size)
		}
		if err != nil {
			return nil, err
		}
		if err := b.addText(number, trimmed); err != nil {
			return nil, err
		}
	}
}

func (b *builder) addText(number int, row []byte) error {
	row, _, _ = bytes.Cut(row, []byte("#"))
	fields := appendFields(make([][]byte, 0, 4), row)
	if len(fields) == 0 {
		return nil
	}
	l, err := parseLine(fields)
	if err == nil {
		return b.add(number, l)
	}
	switch {
	case len(fields) == 2 && bytes.EqualFold(fields[0], []byte(versionWord)):
		if version, err := strconv.Atoi(string(fields[1])); err == nil && version >= 1 && version <= newestVersion {
			return nil
		}
		err = fmt.Errorf("the trace is of version %.20q, and this release reads versions 1 to %d", fields[1], newestVersion)
	case len(b.trace.ops) == 0 && errors.Is(err, errUnknown):
		err = fmt.Errorf("%w: either this is not a trace, or it has a title or header, which needs a # before it", err)
	}
	return &LineError{Line: number, Err: err}
}

// appendFields splits a row at spaces or, as a spreadsheet saves it, at the separator
// that follows its first word. A comma anywhere else could be part of a number.
func appendFields(fields [][]byte, row []byte) [][]byte {
	rest := bytes.TrimSpace(bytes.TrimLeftFunc(row, func(r rune) bool { return r >= 'A' && r != '|' || r == '"' }))
	if len(rest) == 0 || strings.IndexByte(",;|", rest[0]) < 0 {
		for field := range bytes.FieldsSeq(row) {
			fields = append(fields, field)
		}
		return fields
	}
	for field := range bytes.SplitSeq(row, rest[:1]) {
		fields = append(fields, bytes.Trim(field, " \t\""))
	}
	for len(fields) > 0 && len(fields[len(fields)-1]) == 0 { // short rows are padded
		fields = fields[:len(fields)-1]
	}
	return fields
}

func parseLine(fields [][]byte) (l line, err error) {
	word, operands := fields[0], fields[1:]
	for k, form := range forms {
		if len(form.args) != len(operands) || !bytes.EqualFold(word, []byte(form.word)) {
			continue
		}
		l.kind = kind(k)
		for i, arg := range form.args {
			if *l.operand(arg), err = strconv.ParseUint(string(operands[i]), 10, 64); err != nil {
				return l, fmt.Errorf("%s is %.24q, which is not a decimal number from 0 to 2^64-1", arg, operands[i])
			}
		}
		return l, nil
	}
	return l, misfit(word, len(operands))
}

// misfit says why a line has none of the forms.
func misfit(word []byte, operands int) error {
	var usages []string
	for _, form := range forms {
		if bytes.EqualFold(word, []byte(form.word)) {
			usages = append(usages, strconv.Quote(strings.Join(append([]string{form.word}, form.args...), " ")))
		}
	}
	if usages == nil {
		return fmt.Errorf("%w %.24q", errUnknown, word)
	}
	return fmt.Errorf("want %s, but the number of fields after %q is %d", strings.Join(usages, " or "), word, operands)
}
