package fuzz

import (
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
)

// Idioms are what programs do in several related steps, which independent choices
// would seldom line up. A capital letter is a variable: A to D are buffers, S and
// T streams, P and Q pools, G and H graphs, E an event, and X and Y sizes. A ? is
// any operand, and a step that starts with one is there half the time.
var idioms = []string{
	// A buffer is handed to another stream, before or after its first write.
	"alloc A S X; check A T; free A; alloc A S X",
	"?alloc A S X; free A checked; alloc A S X unwritten; fill A T",
	// Memory with work queued on it is reused for another size, or by another process.
	"alloc A S X; free A checked; alloc A S Y unwritten; fill A T",
	"pool P plain; alloc-in A S X P; free A checked; alloc-exported A S X P",
	// Memory is freed before and after the host has caught up, and then wanted elsewhere.
	"alloc A S X; alloc B S Y; ?alloc C S ?; free A; sync S; ?trim 256M; free B checked; ?trim 0; alloc A T ?",
	"alloc A S X; alloc B S Y; ?alloc C S ?; free B; sync S; ?trim 256M; free A checked; ?trim 0; alloc A T ?",
	// Holes are left between live buffers, and something larger is needed.
	"alloc A S 16M; alloc B S 16M; alloc C S 16M; alloc D S 16M; free A; ?sync S; free C checked; alloc A S 32M unwritten; fill A T",
	"alloc A S 32M; alloc B S 16M; alloc C S 16M; ?alloc D S 16M; free A; free C; ?sync S; alloc A ? 48M; ?free A; ?sync S; ?trim 0",
	// Graphs have scratch, inputs and outputs, and are launched in turn.
	"graph-pool P; capture G S P; alloc A S X; alloc B S Y; free A checked; end G; launch G ?; check B T",
	"capture G S P; alloc A S X; end G; capture H ? P; alloc B S Y; ?add B A S; end H; launch G S; launch H T; check A S",
	"alloc A S X; capture G T P ?; alloc B T Y; add B A T ?; ?free A; end G; launch G ?; free A; ?destroy G; ?trim 0; alloc A S X",
	"capture G S P; alloc A S X; fork T S ?; check A T; alloc B T Y; free A; ?join S T ?; free B; alloc A S X; ?split G; alloc B S Y; end G; launch G ?",
	"capture G S P; alloc A S X; transient A; end G; launch G S; check A T; ?launch H ?; ?check A S; launch G S",
	"graph-pool P; graph-pool Q; capture G S P; alloc A S X; transient A; end G; launch G S; capture H T Q; check A T ?; ?free A; end H; launch H T; launch G S",
	// An input is written just before a capture, which waits for it or frees it.
	"alloc A S X; ?sync S; fill A S; record E S; capture G T P ?; wait T E; check A T ?; end G; launch G ?",
	"alloc A S X; capture G T P foreign; check A T ?; ?free A; end G unread; ?free A; alloc A S X; launch G T",
	// Only a graph's nodes name its input, which is freed by a runtime that keeps bare addresses.
	"graph-pool P; alloc A S X; free A address; alloc A S X; capture G T P; check A T unnoted; free A address; end G; alloc A S X; launch G T",
	"graph-pool P; alloc A S X; capture G T P ?; check A T child; ?free A; end G; free A; alloc A S X; launch G T",
	// That input is made and freed during the capture, or named in a way that is easy to miss.
	"graph-pool P; capture G T P ?; alloc A S X; check A T unnoted; ?free A; ?alloc B T Y; free A; end G; alloc A S X; launch G T",
	"graph-pool P; ?alloc A S X; capture G T P ?; ?alloc A S X; touch A T ?; ?free A; ?alloc B T Y; end G; free A; alloc A S X; launch G T",
	// A fork follows a kernel that has only begun.
	"capture G S P; alloc A S X; weak-fork T S A ?; free A; alloc A T X; ?oddity T ?; end G; launch G ?; launch G ?",
	// The host reads managed memory.
	"pool P managed; alloc-in A S X P; ?prefetch A T ?; host-read A S",
	// An urgent stream is forked.
	"release T; lease T urgent; capture G S P ?; fork T S ?; oddity T priority; end G; launch G ?",
	// Buffers are swapped through a table while launches are queued.
	"pool Q ?; graph-pool P; capture G S P ?; keep-pool S Q; end G; alloc-in A T X Q; launch G S; ?destroy G; free A; alloc-in A T X Q",
	// Other code's graphs share a pool, whose buffers go back to their old places.
	"graph-pool P ordered; alloc-in A S X P; capture G S P; alloc B S Y; add B A S; ?free A; end G; ?free B; capture H S P; alloc C S X; end H; launch G T; launch H ?; check C S",
	"graph-pool P ordered; alloc-in A S 32M P; alloc-in B S 16M P; alloc-in C S 32M P; free A; free C; alloc-in A S 48M P; ?check A T; reseat A X; check A S",
	"graph-pool P ordered; capture G S P; alloc A S X; fork T S ?; check A T; free A; alloc A S X; alloc B T Y; end G; launch G T; destroy G; free A; free B; close-pool P; trim 0",
	// Other code captures a stream with no word to us.
	"alloc A S X; free A checked; intrude S T A Y",
	// A use ends early, and the buffer's stream has waited for it.
	"alloc A S X; check A T; done A T; record E T; ?check A T; ?wait S E; free A; alloc A S X",
	// One stream is stuck with freed memory, and others can do without it.
	"alloc A T 96M; stall S 6M; free A checked; ?capture G ? P; alloc B ? 48M",
	"alloc A T 48M; stall S 2M; free A checked; ?capture G ? P; alloc B ? 24M",
	"alloc A S X; alloc B T X; check A T; stall T Y; free A; free B; alloc A S X; alloc B S Y",
	// A pool sleeps while other streams and graphs may be using it.
	"pool P sleepable; alloc-in A S X P; ?sync S; check A T; ?free A; sleep P ?; ?trim 0; wake P; check A S",
	"pool Q sleepable; alloc-in A S X Q; graph-pool P; capture G T P ?; check A T ?; end G; launch G T; sleep Q ?; wake Q; launch G T",
	// An elastic buffer's memory is given back under streams, graphs and a sleep, and then wanted.
	"alloc-elastic A S X; ?sync S; fill A T; ?done A T; give-back A ?; ?trim 0; ?alloc B ? Y; back A ? all; check A ?",
	"graph-pool P; alloc-elastic A S X; capture G S P ?; fill A S ?; end G; launch G T; ?destroy G; give-back A ?; ?trim 0; back A S all; launch G ?",
	"graph-pool P ?; alloc-elastic A T X; capture G S P foreign; fill A S ?; end G; ?launch G S ?; give-back A ?; back A ? all",
	"pool Q sleepable; alloc-elastic-in A S 4M Q; fill A T; ?give-back A last; sleep Q ?; ?give-back A last; ?trim 0; wake Q; back A T all; check A S",
	// A stream goes away with work queued.
	"alloc A S X; check A T; release T; ?adopt T ?; lease T ?; free A; alloc A T X",
	"pin A ?; alloc B S X; copy B A S ?; free A; pin A ?; check B S",
	// A buffer is freed under an undeclared reader, and its memory is wanted elsewhere.
	"alloc A S X; ?sync-device ?; check A T hidden; free A; ?sync S; ?trim 0; alloc B T Y; alloc A S X hidden",
	"pool P ?; alloc A S X; check A T unnoted; free A; ?sync S; alloc-in B S X P",
	"pool P sleepable; alloc-in A S X P; ?sync S; check A T hidden; ?free A; sleep P ?; wake P",
	"alloc-elastic A S X; ?sync S; fill A T hidden; give-back A ?; ?trim 0; back A ? all",
	// Memory with work queued on it is first written by an undeclared user.
	"alloc A T 48M; ?alloc B T 48M; free A checked; ?record E T; ?wait S E; alloc A S 48M hidden",
	"alloc A S 48M; ?alloc B S 48M; check A T; ?done A T; ?record E T; ?wait S E; free A; alloc A S 48M hidden",
	// Forks use a capture's buffers undeclared, and other code launches its graph where we cannot see.
	"capture G S P ?; alloc A S 16M; ?check A S hidden; free A; fork T S ?; alloc B T 16M hidden; ?check B S unnoted; free B; alloc A ? X hidden; end G; launch G ? ?",
	"graph-pool P ?; alloc A T X; capture G S P foreign; check A S ?; alloc B S Y; end G; free A; ?sync-device; launch G S hidden; ?free B; ?release-inputs P; ?destroy G; ?trim 0; alloc A T X",
	// Buffers spill, and their host pages are wanted again by the same stream or another, or go.
	"spill 256M; limit 33M; alloc A S 48M ?; ?alloc B S ?; ?check A T ?; free A; ?review-spills; ?review-spills; ?trim 0; alloc A ? ? ?; alloc C T Y",
	"spill 100M; ?alloc A T X; alloc B S 96M; ?fail ? ? ?; alloc C S Y; alloc D T ?; heal; ?free B ?; ?free C ?; alloc B T 96M",
	// Spilled buffers sleep, and wake with room for them or without.
	"spill 64M; limit 2M; pool P ?; alloc-in A S 3M P; alloc B S 4M; alloc C S 1M; ?free B; sleep-all keep-much; ?limit 0; ?fail ? ? ?; wake-all ?; heal; alloc B S X; free C",
	"spill 64M; limit 2M; pool P sleepable; alloc-in A S 6M P; alloc B S 4M; ?alloc-in C S 1M P; sleep P keep; ?limit 0; wake P; free A; free B; limit 16M; alloc B S 18M",
	// The driver fails during a wake or growth.
	"capture G S P; alloc A S X; end G; capture H S P; alloc B S Y; end H; sleep P ?; fail ? ? ?; wake P; heal; wake P; launch G S",
	"?trim 0; fail ? ? ?; alloc A S X; heal; alloc B S X",
}

// newRand returns the source of all the choices that a few bytes stand for.
func newRand(seed []byte) *rand.Rand {
	return rand.New(rand.NewPCG(uint64(binary.LittleEndian.Uint32(seed)), 0))
}

// randomIdiom returns the steps of an idiom, with its choices made.
func randomIdiom(r *rand.Rand) (steps []step) {
	values := map[string]int{}
	for _, kind := range []struct {
		variables string
		among     int
	}{{"ABCD", bufferSlots}, {"ST", streamSlots}, {"PQ", poolSlots}, {"GH", graphSlots}, {"E", eventSlots}, {"XY", len(sizes.names) - 4}} {
		for i, value := range r.Perm(kind.among)[:len(kind.variables)] {
			values[kind.variables[i:i+1]] = value
		}
	}
	for text := range strings.SplitSeq(idioms[r.IntN(len(idioms))], "; ") {
		text, optional := strings.CutPrefix(text, "?")
		if optional && r.IntN(2) == 0 {
			continue
		}
		words := strings.Fields(text)
		st := step{op: opNamed(words[0])}
		for i, word := range words[1:] {
			names := st.op.operands[i].names
			if value, ok := values[word]; ok {
				st.args[i] = value
			} else if word == "?" {
				st.args[i] = r.IntN(len(names))
			} else if st.args[i] = slices.Index(names, word); st.args[i] < 0 {
				panic("an idiom has the unknown word " + strconv.Quote(word))
			}
		}
		steps = append(steps, st)
	}
	return steps
}

// randomRun returns some steps and idioms. Each run has its own mix, with some
// kinds of step left out and some stressed, which reaches states that an even mix
// seldom does.
func randomRun(r *rand.Rand) (steps []step) {
	var mix []*op
	for _, o := range ops {
		factor := []int{0, 1, 1, 3}[r.IntN(4)]
		if slices.Contains([]string{"alloc", "free", "end", "wake"}, o.name) {
			factor = max(factor, 1)
		}
		mix = append(mix, slices.Repeat([]*op{o}, o.weight*factor)...)
	}
	for n, idiomsIn8 := 10+r.IntN(40), r.IntN(6); len(steps) < n; {
		if r.IntN(8) < idiomsIn8 {
			steps = append(steps, randomIdiom(r)...)
			continue
		}
		st := step{op: mix[r.IntN(len(mix))]}
		for i, o := range st.op.operands {
			st.args[i] = r.IntN(len(o.names))
		}
		steps = append(steps, st)
	}
	return steps
}

// generate returns a seed's input: any configuration, streams, pools and a few runs.
func generate(seed uint64) []byte {
	r := rand.New(rand.NewPCG(seed, 1))
	data := binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(nil, r.Uint64()), r.Uint64())[:headerBytes]
	for _, name := range []string{"lease", "lease", "lease", "graph-pool", "pool"} {
		data = binary.LittleEndian.AppendUint32(append(data, opcodeOf(opNamed(name))), r.Uint32())
	}
	for range 1 + r.IntN(4) {
		data = binary.LittleEndian.AppendUint32(append(data, firstRunOpcode), r.Uint32())
	}
	return data
}
