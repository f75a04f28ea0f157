package report

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"errors"
)

// columns packs long lists of numbers for the page, whose columns.js unpacks them.
// A million numbers as JSON would be slow to parse, and several times as large.
type columns struct {
	// Names and Lengths describe the columns, in order.
	Names   []string
	Lengths []int
	// Packed is gzipped. It has each number as a varint of its difference from the
	// one before it in its column.
	Packed []byte

	plain []byte
}

func (c *columns) add(name string, length int, value func(i int) int64) {
	c.Names, c.Lengths = append(c.Names, name), append(c.Lengths, length)
	var last int64
	for i := range length {
		next := value(i)
		c.plain, last = binary.AppendVarint(c.plain, next-last), next
	}
}

func (c *columns) pack() error {
	var packed bytes.Buffer
	zipped, _ := gzip.NewWriterLevel(&packed, gzip.BestSpeed) // the level is valid
	_, err := zipped.Write(c.plain)
	err = errors.Join(err, zipped.Close())
	c.Packed, c.plain = packed.Bytes(), nil
	return err
}

// numbering gives each distinct value the next number from 0.
type numbering[K comparable] struct {
	values  []K
	numbers map[K]int
}

func (n *numbering[K]) of(value K) int {
	number, known := n.numbers[value]
	if !known {
		if n.numbers == nil {
			n.numbers = map[K]int{}
		}
		number = len(n.values)
		n.numbers[value], n.values = number, append(n.values, value)
	}
	return number
}
