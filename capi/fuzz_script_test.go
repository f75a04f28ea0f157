//go:build linux && cgo

package capi

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
)

// A script is some options and a sequence of steps. It has two forms: bytes, all of which mean
// something, and text with a step to a line.
type script struct {
	options option
	steps   []step
}

// An option is a departure from two lazy devices of 256 MiB, whose allocators the service opens.
type option uint8

const (
	overGo    option = 1 << iota // the allocators are a Go program's
	small                        // the devices have 96 MiB
	roomy                        // they have 4 GiB, which overrides small
	oneDevice                    // every step names device 0
	oldDriver                    // CUDA 12.4, which has no context events
	strict                       // the driver does all that cuda.h allows, and never reuses a handle
	unwatched                    // only the step "verify" reads the books, so deferred calls pile up
	neighbour                    // a third device is called while a step waits or maps
)

var optionNames = []string{"over-go", "small", "roomy", "one-device", "old-driver", "strict", "unwatched", "neighbour"}

func (s script) has(o option) bool { return s.options&o != 0 }

// An op is a kind of step. Its function reports whether the step could be taken.
type op struct {
	name     string
	weight   int // its share of random steps
	run      func(*machine, args) bool
	operands []operand
}

// An operand is a choice among names.
type operand []string

type args [4]int

type step struct {
	*op
	args args
}

func (st step) word(i int) string { return st.operands[i][st.args[i]] }

func numbered(prefix string, n int) (o operand) {
	for i := range n {
		o = append(o, prefix+strconv.Itoa(i))
	}
	return o
}

// bytesOf reads a sum such as 16M+4.
func bytesOf(sum string) (total int64) {
	for term := range strings.SplitSeq(sum, "+") {
		n, _ := strconv.ParseInt(strings.TrimRight(term, "KM"), 10, 64)
		total += n << map[byte]int{'K': 10, 'M': 20}[term[len(term)-1]]
	}
	return total
}

const (
	stepBytes = 1 + len(args{})
	mostSteps = 300
)

func decode(data []byte) (s script) {
	if len(data) == 0 {
		return s
	}
	s.options = option(data[0])
	for b := range slices.Chunk(data[1:], stepBytes) {
		if len(b) < stepBytes || len(s.steps) == mostSteps {
			break
		}
		st := step{op: ops[int(b[0])%len(ops)]}
		for i, o := range st.operands {
			st.args[i] = int(b[1+i]) % len(o)
		}
		s.steps = append(s.steps, st)
	}
	return s
}

// generate returns a random script. Each leaves out some kinds of step and favours some
// operands, so that the steps that remain meet each other often.
func generate(seed uint64) []byte {
	r := rand.New(rand.NewPCG(seed, 0))
	data := []byte{byte(r.Uint32() & r.Uint32())}
	var bag []int
	favourites := make([]args, len(ops))
	for i, o := range ops {
		bag = append(bag, slices.Repeat([]int{i}, o.weight*[]int{min(o.weight/10, 1), 1, 1, 3}[r.IntN(4)])...)
		favourites[i] = args{r.IntN(256), r.IntN(256), r.IntN(256), r.IntN(256)}
	}
	add := func(code int) {
		data = append(data, byte(code))
		for _, favourite := range favourites[code] {
			data = append(data, byte([]int{favourite, r.IntN(256)}[r.IntN(2)]))
		}
	}
	for _, name := range strings.Fields("stream stream stream pool pool pool") {
		add(opcodeOf(name))
	}
	for range 20 + r.IntN(120) {
		if r.IntN(12) > 0 {
			add(bag[r.IntN(len(bag))])
			continue
		}
		bound := map[string]byte{}
		for text := range strings.SplitSeq(idioms[r.IntN(len(idioms))], "; ") {
			words := strings.Fields(text)
			add(opcodeOf(words[0]))
			operands := data[len(data)-len(args{}):]
			for i, word := range words[1:] {
				if choice := slices.Index(ops[opcodeOf(words[0])].operands[i], word); choice >= 0 {
					operands[i] = byte(choice)
				} else if before, ok := bound[word]; ok {
					operands[i] = before
				} else if word != "_" {
					bound[word] = operands[i]
				}
			}
		}
	}
	return data
}

// idioms are runs of steps that chance seldom puts together. A capital letter stands for the
// same random choice throughout its idiom. Other operands that are not given are random.
var idioms = []string{
	"alloc B S Z filled; free B; alloc B S Z unwritten; fill B T; free B; alloc B S Z filled",
	"alloc B S Z filled; check B T; free B; trim; alloc B T Z filled",
	"retire S; stream S D fleeting U; alloc B S Z filled; free B; retire S unsaid; stream S D fleeting U; alloc B S Z filled",
	"alloc B S Z filled; free B; retire S; stream S; alloc B S Z filled",
	"pool P S graph; alloc B S Z filled; capture G S P; alloc C S; check B S; free B; end G well; launch G; alloc B S Z filled; launch G",
	"pool P S graph; alloc B S Z filled; capture G S P announced; check B S hidden; end G well; free B; alloc B S Z filled; launch G",
	"pool P S graph; alloc B S Z filled; capture G S P announced; check B S; end G well; launch G; free B; close-pool P; alloc B S Z filled",
	"pool P S graph; capture G S P; alloc C S; fork T G; alloc B T; check C T; free C; alloc-in C S; end G well; launch G; free B; free C",
	"pool P S graph; capture G S P announced; alloc B S; end G well; launch G; free B; close-pool P; trim; alloc B",
	"pool P S graph; alloc-in B S Z P; save K P; check B; free B; alloc-in C S _ P; fill C; restore K; fill B",
	"retire S; stream S _ _ undeclared; capture G S _ unannounced; alloc B S; alloc-in C S; free B; end G well; launch G; finish G; alloc B",
	"pool P S scratch; record G S P; alloc B S; alloc C S; free C; transient B; trim; synchronize; end G well; launch G; check B; launch G",
	"pool P S scratch; lend S P; alloc B S; alloc C S; transient B; check C; free C; reopen; end; check B; lend S P; alloc C S; end",
	"pool P S scratch; lend S P; alloc B S; free B quickly; end; alloc B S",
	"pool P S sleepable; alloc-in B S _ P; check B; sleep P; alloc; wake P; check B",
	"pool P S; limit-pool P; alloc-in B S _ P; alloc-in C S _ P; free B; alloc-in B S _ P",
	"pool P S eager; alloc-in B S _ P; limit-default; alloc C S; alloc-in B S _ P; free C; alloc C S",
	"limit-default; pool P S eager; alloc-in B S Z P; free B; synchronize; alloc B S Z; alloc-in C S Z P; free C; synchronize; alloc C S Z",
	"pool P S graph; alloc-in B S _ P; alloc-in C S _ P; free B; alloc-in B S _ P; revive B; revive C",
	"peer d0; peer d1; alloc B S Z filled; check B; free B; alloc B S Z filled",
	"peer d0; peer d1; pool P S graph; alloc B T Z filled; capture G S P announced; check B S hidden; free B; alloc B T Z filled; end G well; launch G",
	"alloc B S Z filled; check B T; free B; alloc-at B S Z; check B T; free B; alloc-at B S",
	"pool P S; alloc-in C S _ P; alloc-in B S Z P; free C; free B; alloc-at B S Z P; check B T; alloc-in C S _ P",
	"retire T; stream T D fleeting declared; retire S; stream S D plain; pool P S graph; alloc B T; capture G S P announced; check B S undeclared; free B; end G well; launch G",
	// In these, the second buffer could come from a shelf.
	"alloc B S 4 filled; free B; alloc B S 500 unwritten; fill B T declared; verify; free B; misuse; alloc B S 4",
	"retire S; stream S D announced; alloc B S 1M filled; free B; alloc B S 900K unwritten; verify; alloc C S 100K unwritten; fill C T declared; free B; alloc B S 1M filled",
	"alloc B S 1M+4 filled; free B; alloc B S 1M+260 unwritten; verify; free B; alloc B S 1M+4 unwritten; fill B T declared",
	"alloc B S 100K filled; alloc C S 100K filled; free B; check C T declared; free C; alloc B T 100K filled; alloc C S 100K filled",
	"retire S; stream S D fleeting undeclared; alloc B S 1M filled; free B; retire S unsaid; stream S D fleeting undeclared; alloc B S 1M filled",
	"retire S; stream S D announced U; alloc B S 1M filled; retire S destroy; stream S D announced U; free B; alloc B S 1M filled",
	"retire S; stream S D announced; pool P S graph; alloc B S 1M filled; alloc C S 1M filled; free C; capture G S P announced; alloc C S 1M; check B S hidden; end G well; free B; alloc B S 1M filled; launch G",
	"retire S; stream S D announced declared; pool P S scratch; alloc B S 100K; lend S P; free B; alloc B S 100K; end; verify",
	"retire S; stream S D announced; pool P S eager; alloc-in B S 1M P; alloc-in C S 2M P; limit-pool P 2M live; free B; alloc-in B S 1M P",
	"retire S; stream S D announced; pool P S graph; alloc-in B S 1M P; save K P; alloc-in C S 1M P; restore K; misuse",
	"alloc B S 516; free B; history on; alloc B S 516; free B now; verify",
	"alloc B S; reopen; stream S; alloc B S; free B quickly",
	"alloc B S Z filled; share B S live; share B S freed",
	"elastic B S; back B S; check B; give-back B; back B; check B",
}

func opcodeOf(name string) int {
	return slices.IndexFunc(ops, func(o *op) bool { return o.name == name })
}

func (s script) String() string {
	text := "options"
	for i, name := range optionNames {
		if s.has(1 << i) {
			text += " " + name
		}
	}
	for _, st := range s.steps {
		text += "\n" + st.name
		for i := range st.operands {
			text += " " + st.word(i)
		}
	}
	return text + "\n"
}

// parse reads the text form. A # starts a comment.
func parse(text string) (s script, err error) {
	for line := range strings.Lines(text) {
		line, _, _ = strings.Cut(line, "#")
		words := strings.Fields(line)
		if len(words) == 0 {
			continue
		}
		choose := func(word string, among []string) int {
			if !slices.Contains(among, word) {
				err = fmt.Errorf("in %q, %q is none of %q", line, word, among)
			}
			return max(slices.Index(among, word), 0)
		}
		switch code := opcodeOf(words[0]); {
		case words[0] == "options":
			for _, word := range words[1:] {
				s.options |= 1 << choose(word, optionNames)
			}
		case code < 0 || len(words) != 1+len(ops[code].operands):
			return s, fmt.Errorf("%q is not a step with all its operands", line)
		default:
			st := step{op: ops[code]}
			for i, o := range st.operands {
				st.args[i] = choose(words[1+i], o)
			}
			s.steps = append(s.steps, st)
		}
	}
	return s, err
}
