package pickle

import (
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/gpumem/gpumem/snapshot/internal/limit"
)

func (d *Document) show(v Value) string {
	switch v.Kind() {
	case Int, Bool:
		return fmt.Sprint(v.Int())
	case String:
		return fmt.Sprintf("%q", d.Text(v))
	case List, Dict:
		var items []string
		for _, item := range d.Items(v) {
			items = append(items, d.show(item))
		}
		return fmt.Sprint(items)
	}
	return v.Kind().String()
}

var wellFormed = map[string]string{
	"\x80\x02(K\xffM\x00\x01J\xff\xff\xff\xff\x88\x89Nt.":                                   "[255 256 -1 1 0 None]",
	"\x80\x02\x8a\x00\x8a\x02\x00\x80\x8a\x06\x00\x00\x00\x00\x00\x7f\x87.":                 "[0 -32768 139637976727552]",
	"\x80\x02\x8a\x09\xff\xff\xff\xff\xff\xff\xff\xff\x00.":                                 "a float or a huge integer",
	"\x80\x04\x95\x09\x00\x00\x00\x00\x00\x00\x00}\x94\x8c\x01a)s.":                         `["a" []]`,
	"\x80\x02]q\x01(X\x01\x00\x00\x00aq\x02h\x02e.\x00\x00":                                 `["a" "a"]`,
	"\x80\x05]\x94K\x01aj\x00\x00\x00\x00K\x02a\x86." /* a shared list that grows later */ : "[[1 2] [1 2]]",
}

func TestDecode(t *testing.T) {
	for file, want := range wellFormed {
		doc, err := Decode(iotest.OneByteReader(strings.NewReader(file)))
		if err != nil {
			t.Fatalf("%q: %v", file, err)
		}
		if got := doc.show(doc.Root); got != want {
			t.Errorf("%q: got %s, want %s", file, got, want)
		}
		for n := 1; n <= strings.LastIndexByte(file, opStop); n++ {
			if _, err := Decode(strings.NewReader(file[:n])); !errors.Is(err, limit.ErrTruncated) {
				t.Errorf("%q: got %v, want it called truncated", file[:n], err)
			}
		}
	}
}

func TestNamingAClassIsRefused(t *testing.T) {
	for _, file := range []string{
		"\x80\x02ccollections\nOrderedDict\n)R.",
		"\x80\x04\x8c\x0bcollections\x8c\x0bOrderedDict\x93)R.",
		"\x80\x02\x82\x01.",
		"\x80\x02K\x01Q.",
	} {
		if _, err := Decode(strings.NewReader(file)); !errors.Is(err, ErrCode) {
			t.Errorf("%q: got %v, want ErrCode", file, err)
		}
	}
}

func TestBadPicklesAreNamed(t *testing.T) {
	for file, want := range map[string]string{
		"":                                   "is empty",
		"(lp0\n.":                            "not a pickle of protocol 2",
		"\x80\x06N.":                         "protocol 6",
		"\x80\x02.":                          "does not end with one value",
		"\x80\x02h\x05.":                     "at byte 4, it refers to a value",
		"\x80\x02Nr\xff\xff\xff\x7f":         "memoizes a value",
		"\x80\x02}Na.":                       "cannot hold them",
		"\x80\x02}(Nu.":                      "cannot hold them",
		"\x80\x02]Ne.":                       "cannot hold them",
		"\x80\x02N\x87.":                     "lacks its items",
		"\x80\x04\x8f.":                      "opcode 0x8f",
		"\x80\x02N.\x80\x02N.":               "more data follows",
		"\x80\x02X\xff\xff\xff\xff":          "bytes in one string",
		"\x80\x02" + strings.Repeat("(", 65): "64 levels of nesting",
		"\x80\x02)" + strings.Repeat("\x85", 64) + ".": "64 levels of nesting",
		"\x80\x02" + strings.Repeat("N", 1<<22+1):      "waiting for their container",
	} {
		if _, err := Decode(strings.NewReader(file)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.30q: got %v, want an error with %q", file, err, want)
		}
	}
}

func TestEncodedValuesDecode(t *testing.T) {
	numbers := []int64{0, 255, 256, -1, 1 << 31, -1<<31 - 1, 1 << 58}
	var file strings.Builder
	var want []string
	e := NewEncoder(&file)
	e.List(2500, func(i int) {
		key, n := fmt.Sprint(i%400), numbers[i%len(numbers)]
		e.Dict(func() { e.Key(key+"\xff").Pair(n, 1) })
		want = append(want, fmt.Sprintf("[%q [%d 1]]", key+"\uFFFD", n))
	})
	if err := e.Close(); err != nil {
		t.Fatal(err)
	}
	doc, err := Decode(strings.NewReader(file.String()))
	if err != nil {
		t.Fatal(err)
	}
	if got := doc.show(doc.Root); got != fmt.Sprint(want) || strings.Count(file.String(), "\uFFFD") != 400 {
		t.Errorf("got %d strings, want 400, in %.300s", strings.Count(file.String(), "\uFFFD"), got)
	}
}

func TestEqualListsShareTheirMemory(t *testing.T) {
	const events = 20_000
	stack := "](" + strings.Repeat("K\x07", 100) + "e"
	// The first list grows after its items have been stored, which must not reach the others.
	doc, err := Decode(strings.NewReader("\x80\x04](" + stack + "K\x08a" + strings.Repeat(stack, events) + stack + "K\x09ae."))
	if err != nil {
		t.Fatal(err)
	}
	lists, sevens := doc.Items(doc.Root), strings.Repeat("7 ", 99)+"7"
	for i, want := range map[int]string{0: sevens + " 8", 1: sevens, events: sevens, events + 1: sevens + " 9"} {
		if got := doc.show(lists[i]); got != "["+want+"]" {
			t.Errorf("list %d is %s", i, got)
		}
	}
	if perList := doc.Allocated / events; perList > 100 {
		t.Errorf("each list of 800 bytes took %d", perList)
	}
}

func TestLongStringsStayWhole(t *testing.T) {
	sizes, file := []int{0, textPiece, 0, 1, textPiece - 1, 1, 700_000, 700_000}, "\x80\x04("
	for i, size := range sizes {
		file += string(binary.LittleEndian.AppendUint32([]byte("X"), uint32(size))) + strings.Repeat(fmt.Sprint(i), size)
	}
	doc, err := Decode(strings.NewReader(file + "t."))
	if err != nil {
		t.Fatal(err)
	}
	for i, v := range doc.Items(doc.Root) {
		if got := string(doc.Text(v)); got != strings.Repeat(fmt.Sprint(i), sizes[i]) {
			t.Errorf("string %d has %d bytes: %.20s", i, len(got), got)
		}
	}
}

func FuzzDecode(f *testing.F) {
	for file := range wellFormed {
		f.Add(file)
	}
	f.Fuzz(func(t *testing.T, file string) {
		doc, err := Decode(strings.NewReader(file))
		if err == nil && (doc.Root.Kind() == Missing || doc.Size > int64(len(file))) {
			t.Errorf("%d bytes gave %d values and a root that is %v", len(file), doc.Size, doc.Root.Kind())
		}
	})
}
