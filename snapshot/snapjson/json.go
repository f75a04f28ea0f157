// Package snapjson reads and writes gpumem's own snapshot format, which keeps
// everything that a snapshot holds.
package snapjson

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/gpumem/gpumem/snapshot"
	"github.com/gpumem/gpumem/snapshot/internal/limit"
)

// Version is the format version that Write writes, and the newest that Read reads.
const Version = 1

const formatName = "gpumem-snapshot"

// ErrNewerVersion is the error for a file that only a later release can read.
var ErrNewerVersion = errors.New("the snapshot is in a newer format")

type header struct {
	Format  string `json:"format"`
	Version int    `json:"version"`
}

type file struct {
	header
	Snapshots []wireSnapshot `json:"snapshots"`
}

// Write writes the snapshots, one for each device.
func Write(w io.Writer, snaps ...*snapshot.Snapshot) error {
	if err := validate(snaps); err != nil {
		return err
	}
	data, err := json.Marshal(file{header{formatName, Version}, convert(snaps, encodeSnapshot)})
	if err != nil {
		return err
	}
	if _, err := new(meter).Write(data); err != nil {
		return fmt.Errorf("the snapshot could not be read back: %w", err)
	}
	_, err = w.Write(append(data, '\n'))
	return err
}

// Read returns the file's snapshots, which are valid. There is at least one.
func Read(r io.Reader) ([]*snapshot.Snapshot, error) {
	data, err := io.ReadAll(io.TeeReader(limit.FileBytes.Reader(r), new(meter)))
	if err != nil {
		return nil, err
	}
	var f file
	if err := json.Unmarshal(data, &f); err != nil {
		// Another kind of file, or another version, may have any shape.
		return nil, cmp.Or(checkHeader(data), fmt.Errorf("the snapshot is damaged: %w", err))
	}
	if err := f.check(); err != nil {
		return nil, err
	}
	snaps := make([]*snapshot.Snapshot, len(f.Snapshots))
	var frames int64
	for i, wire := range f.Snapshots {
		for _, site := range wire.allSites() {
			frames += int64(len(site.Frames))
			if err := cmp.Or(limit.StackDepth.Check(int64(len(site.Frames))), limit.Frames.Check(frames)); err != nil {
				return nil, err
			}
		}
		if snaps[i], err = wire.decode(); err != nil {
			return nil, err
		}
	}
	if err := validate(snaps); err != nil {
		return nil, err
	}
	return snaps, nil
}

func checkHeader(data []byte) error {
	var h header
	decoder := json.NewDecoder(bytes.NewReader(data))
	err := decoder.Decode(&h)
	syntax, badSyntax := errors.AsType[*json.SyntaxError](err)
	switch {
	case errors.Is(err, io.EOF):
		return limit.ErrEmpty
	case errors.Is(err, io.ErrUnexpectedEOF):
		return limit.ErrTruncated
	case badSyntax:
		return fmt.Errorf("%w: its JSON is bad at byte %d: %w", limit.ErrWrongKind, syntax.Offset, err)
	}
	return h.check()
}

func (h header) check() error {
	switch {
	case h.Format != formatName:
		return fmt.Errorf("%w: it is JSON without \"format\": %q", limit.ErrWrongKind, formatName)
	case h.Version > Version:
		return fmt.Errorf("%w: it is version %d, and this gpumem reads up to version %d; upgrade gpumem", ErrNewerVersion, h.Version, Version)
	case h.Version < 1:
		return errors.New(`the snapshot is damaged: its "version" is not written as an integer, such as 1`)
	}
	return nil
}

func validate(snaps []*snapshot.Snapshot) error {
	if len(snaps) == 0 {
		return errors.New("the list of snapshots is empty")
	}
	seen := map[int]bool{}
	for _, snap := range snaps {
		index := snap.Device.Index
		if seen[index] {
			return fmt.Errorf("there are two snapshots of device %d", index)
		}
		seen[index] = true
		if err := snap.Validate(); err != nil {
			return fmt.Errorf("device %d: %w", index, err)
		}
	}
	return nil
}

// convert maps a slice, and keeps the difference between nil and empty.
func convert[From, To any](from []From, by func(From) To) []To {
	if from == nil {
		return nil
	}
	to := make([]To, len(from))
	for i := range from {
		to[i] = by(from[i])
	}
	return to
}
