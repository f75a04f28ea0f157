package fuzz

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// A script is a configuration and a sequence of steps. It has two forms: bytes,
// all of which mean something, and text with a step to a line.
type script struct {
	capacity int // an index into capacities
	options  option
	steps    []step
}

type step struct {
	op   *op
	args args
}

type args [4]int

var capacities = amounts("128M", "64M", "256M", "512M")

// An option is a departure from a small simulated device that runs work only
// when it must, under the zero alloc.Config.
type option uint32

const (
	byLimit      option = 1 << iota // the capacity is Config.Limit, on a larger device
	prompt                          // work runs as it is queued
	noVirtual                       // the device has no virtual memory
	fewAddresses                    // it refuses large reservations
	registered                      // it can use registered host memory
	oldDriver                       // it is CUDA 12.4, with no batched copies and no context events
	shuffled                        // it returns other addresses
	poison
	headroom
	history
	twoStreams
	noPinnedCache
	relief      // an out-of-memory hook frees buffers
	roomy       // the device is so large that nothing runs short unless a limit is set
	bareHandles // kernels are queued outside Do, which the allocator does not notice
	integrated  // the device shares the host's memory
	wsl         // it makes pages resident late, and has no RDMA
	strict      // it does all that cuda.h allows, and crashes on a destroyed stream
	plainOnly   // Config.NoVirtualMemory
	unitPages   // pages are as small as they really are on so small a device
	undeclared  // every stream has alloc.UndeclaredUses
	mixed       // only s0 and s2 do
	reshuffled  // it returns yet other addresses; this one has no name, since no script asks for it
)

var optionNames = []string{
	"limit", "prompt", "no-virtual", "few-addresses", "registered", "old-driver", "shuffled",
	"poison", "headroom", "history", "two-streams", "no-pinned-cache", "relief",
	"roomy", "bare-handles", "integrated", "wsl", "strict", "plain-only", "unit-pages",
	"undeclared", "mixed",
}

func (s script) has(o option) bool { return s.options&o != 0 }

const (
	headerBytes = 12
	stepBytes   = 1 + len(args{})
	mostSteps   = 300

	// The opcodes below these are single steps. These stand for an idiom or a random
	// run, so that a small mutation can make a large change that still makes sense.
	firstIdiomOpcode = 128
	firstRunOpcode   = 192
)

func opcodeOf(o *op) byte { return byte(slices.Index(ops, o)) }

// decode gives each option three bits, so that most are off in random bytes.
func decode(data []byte) (s script) {
	if len(data) < headerBytes {
		return s
	}
	s.capacity = int(data[0]) % len(capacities.names)
	for i := range optionNames {
		if data[1+i/2]>>(i%2*4)&7 == 7 {
			s.options |= 1 << i
		}
	}
	for b := range slices.Chunk(data[headerBytes:], stepBytes) {
		switch {
		case len(b) < stepBytes || len(s.steps) >= mostSteps:
			return s
		case b[0] >= firstRunOpcode:
			s.steps = append(s.steps, randomRun(newRand(b[1:]))...)
		case b[0] >= firstIdiomOpcode:
			s.steps = append(s.steps, randomIdiom(newRand(b[1:]))...)
		default:
			st := step{op: ops[int(b[0])%len(ops)]}
			for i, o := range st.op.operands {
				st.args[i] = int(b[1+i]) % len(o.names)
			}
			s.steps = append(s.steps, st)
		}
	}
	return s
}

func (s script) encode() []byte {
	data := make([]byte, headerBytes)
	data[0] = byte(s.capacity)
	for i := range optionNames {
		if s.has(1 << i) {
			data[1+i/2] |= 7 << (i % 2 * 4)
		}
	}
	for _, st := range s.steps {
		data = append(data, opcodeOf(st.op))
		for _, arg := range st.args {
			data = append(data, byte(arg))
		}
	}
	return data
}

func (s script) String() string {
	var b strings.Builder
	b.WriteString("device " + capacities.names[s.capacity])
	for i, name := range optionNames {
		if s.has(1 << i) {
			b.WriteString(" " + name)
		}
	}
	for _, st := range s.steps {
		b.WriteString("\n" + st.String())
	}
	return b.String() + "\n"
}

func (st step) String() string {
	words := []string{st.op.name}
	for i, o := range st.op.operands {
		if o.numeric {
			words = append(words, strconv.Itoa(st.args[i]))
		} else {
			words = append(words, o.names[st.args[i]])
		}
	}
	return strings.TrimSpace(strings.Join(words, " "))
}

// parse reads the text form. A # starts a comment.
func parse(text string) (s script, err error) {
	for n, line := range strings.Split(strings.TrimPrefix(text, "\ufeff"), "\n") {
		line, _, _ = strings.Cut(line, "#")
		switch words := strings.Fields(line); {
		case len(words) == 0:
		case words[0] == "device":
			err = s.parseDevice(words[1:])
		default:
			err = s.parseStep(words[0], words[1:])
		}
		if err != nil {
			return s, fmt.Errorf("line %d: %w", n+1, err)
		}
	}
	return s, nil
}

func (s *script) parseDevice(words []string) error {
	for _, word := range words {
		if i := slices.Index(capacities.names, word); i >= 0 {
			s.capacity = i
		} else if i := slices.Index(optionNames, word); i >= 0 {
			s.options |= 1 << i
		} else {
			return fmt.Errorf("%q is none of %q and %q", word, capacities.names, optionNames)
		}
	}
	return nil
}

func (s *script) parseStep(name string, words []string) error {
	st := step{op: opNamed(name)}
	if st.op == nil {
		return fmt.Errorf("no step is called %q", name)
	}
	if len(words) > len(st.op.operands) {
		return fmt.Errorf("%s takes at most %d operands", name, len(st.op.operands))
	}
	for i, o := range st.op.operands {
		word := "" // the usual way of doing a step has no name
		if i < len(words) {
			word = words[i]
		}
		if n, err := strconv.Atoi(word); o.numeric && err == nil && n >= 0 {
			st.args[i] = n
		} else if st.args[i] = slices.Index(o.names, word); st.args[i] < 0 {
			return fmt.Errorf("operand %d of %s is %q, not one of %q", i+1, name, word, o.names)
		}
	}
	s.steps = append(s.steps, st)
	return nil
}
