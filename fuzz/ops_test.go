package fuzz

import (
	"slices"
	"strconv"
	"strings"
)

// An op is a kind of step.
type op struct {
	name     string
	weight   int // its share of random steps
	run      func(*machine, args)
	operands []operand
}

// An operand is a choice among names. If a step's choice does not fit, as when
// it names an empty slot, the next that does is taken, so few steps are wasted.
type operand struct {
	names   []string
	numeric bool                     // the text form takes any count
	fresh   bool                     // it names a buffer to be made, so any that is there is freed first
	fits    func(*machine, int) bool // nil if all do
}

const (
	kiB = 1 << 10
	miB = 1 << 20

	bufferSlots, streamSlots, poolSlots, graphSlots, eventSlots = 16, 4, 4, 4, 2
)

func slots(prefix string, n int, fits func(*machine, int) bool) operand {
	o := operand{numeric: prefix == "", fits: fits}
	for i := range n {
		o.names = append(o.names, prefix+strconv.Itoa(i))
	}
	return o
}

func count(n int) operand { return slots("", n, nil) }

// ways lists the ways of doing a step. One that is repeated is chosen more often.
func ways(names ...string) operand { return operand{names: names} }

// amounts are sums such as 16M+256.
func amounts(names ...string) operand { return operand{names: names} }

func (o operand) bytes(i int) (total int64) {
	for term := range strings.SplitSeq(o.names[i], "+") {
		n, _ := strconv.ParseInt(strings.TrimRight(term, "KM"), 10, 64)
		switch term[len(term)-1] {
		case 'K':
			n *= kiB
		case 'M':
			n *= miB
		}
		total += n
	}
	return total
}

// The sizes lie around the allocator's granule, size classes, units and pages.
var (
	sizes = amounts("256", "1", "260", "4K", "100K", "512K", "1M", "1M+4", "1M+512K", "2M", "2M+256", "3M", "4M", "6M", "8M",
		"10M+12", "14M", "16M", "16M", "16M", "16M+256", "18M", "24M", "30M", "32M", "32M", "34M", "48M", "50M+4K", "64M", "96M", "200M")
	pinnedSizes = amounts("256", "5", "4K", "64K", "1M", "2M+4")
	totals      = amounts("0", "0", "2M", "16M", "33M", "64M", "100M", "256M")
	alignments  = amounts("512", "1", "4K", "1M", "2M")
)

var (
	newBuffer     = operand{names: aBuffer.names, fresh: true}
	aBuffer       = slots("b", bufferSlots, func(m *machine, i int) bool { return m.buffers[i] != nil })
	anOutput      = slots("b", bufferSlots, func(m *machine, i int) bool { return m.buffers[i] != nil && m.buffers[i].inCapture() })
	newStream     = slots("s", streamSlots, func(m *machine, i int) bool { return m.streams[i] == nil })
	aStream       = slots("s", streamSlots, func(m *machine, i int) bool { return m.streams[i] != nil && !m.streams[i].stuck })
	running       = slots("s", streamSlots, func(m *machine, i int) bool { return m.streams[i].running() })
	capturing     = slots("s", streamSlots, func(m *machine, i int) bool { return m.streams[i] != nil && m.streams[i].graph != nil })
	capturable    = slots("s", streamSlots, func(m *machine, i int) bool { return running.fits(m, i) && !m.streams[i].legacy() })
	newPool       = slots("p", poolSlots, func(m *machine, i int) bool { return m.handles[i] == nil })
	aPool         = slots("p", poolSlots, func(m *machine, i int) bool { return m.handles[i] != nil })
	eagerPool     = slots("p", poolSlots, func(m *machine, i int) bool { return m.handles[i] != nil && m.handles[i].eager != nil })
	servingPool   = slots("p", poolSlots, func(m *machine, i int) bool { return eagerPool.fits(m, i) || orderedPool.fits(m, i) })
	orderedPool   = slots("p", poolSlots, func(m *machine, i int) bool { return m.handles[i] != nil && m.handles[i].pool.ordered })
	orderedBuffer = slots("b", bufferSlots, func(m *machine, i int) bool { return m.buffers[i] != nil && m.buffers[i].ordered() })
	graphPool     = slots("p", poolSlots, func(m *machine, i int) bool { return m.handles[i] != nil && m.handles[i].graphs != nil })
	sleeper       = slots("p", poolSlots, func(m *machine, i int) bool { return m.handles[i] != nil && m.handles[i].pool.asleep })
	newGraph      = slots("g", graphSlots, func(m *machine, i int) bool { return m.graphs[i] == nil && len(m.open) < 2 })
	aGraph        = slots("g", graphSlots, func(m *machine, i int) bool { return m.graphs[i] != nil && !m.graphs[i].open })
	innermost     = slots("g", graphSlots, func(m *machine, i int) bool { return len(m.open) > 0 && m.graphs[i] == m.open[len(m.open)-1] })
	lending       = slots("s", streamSlots, func(m *machine, i int) bool { return m.loan != nil && m.streams[i] == m.loan.origin })
	lentBuffer    = slots("b", bufferSlots, func(m *machine, i int) bool {
		return m.buffers[i] != nil && m.loan != nil && m.buffers[i].graph == &m.loan.graph
	})
	managedBuffer = slots("b", bufferSlots, func(m *machine, i int) bool { return m.buffers[i] != nil && m.buffers[i].managed() })
	anyEvent      = slots("e", eventSlots, nil)
	anEvent       = slots("e", eventSlots, func(m *machine, i int) bool { return m.events[i] != nil })
	reach         = ways("", "hidden", "hidden", "view", "unnoted", "child")
)

var ops []*op

// The table refers to itself through the steps that run other steps.
func init() {
	add := func(name string, weight int, run func(*machine, args), operands ...operand) {
		ops = append(ops, &op{name, weight, run, operands})
	}
	add("alloc", 32, (*machine).alloc, newBuffer, aStream, sizes, ways("", "", "hidden", "unwritten"))
	add("alloc-in", 10, (*machine).allocIn, newBuffer, aStream, sizes, servingPool)
	add("alloc-aligned", 3, (*machine).allocAligned, newBuffer, aStream, sizes, alignments)
	add("alloc-scoped", 1, (*machine).allocScoped, newBuffer, aStream, sizes)
	add("alloc-available", 1, (*machine).allocAvailable, newBuffer, running)
	add("alloc-exported", 1, (*machine).allocExported, newBuffer, running, sizes, eagerPool)
	add("pin", 3, (*machine).pin, newBuffer, pinnedSizes)
	add("free", 28, (*machine).free, aBuffer, ways("", "", "checked", "hidden", "address"))
	add("fill", 10, (*machine).fill, aBuffer, aStream, reach)
	add("check", 14, (*machine).check, aBuffer, aStream, reach)
	add("add", 6, (*machine).add, aBuffer, aBuffer, aStream, ways("", "", "unnoted", "declared", "pool-declared"))
	add("touch", 4, (*machine).touch, aBuffer, capturing, ways("memory-operation", "packed", "conditional", "host-function"))
	add("done", 3, (*machine).endUse, aBuffer, aStream)
	add("copy", 4, (*machine).copy, aBuffer, aBuffer, aStream, ways("", "", "batch", "driver-batch", "singles"))
	add("zero", 1, (*machine).zero, aBuffer, aStream)
	add("upload", 2, (*machine).upload, aBuffer, running)
	add("download", 1, (*machine).download, aBuffer, running)
	add("lookup", 1, (*machine).lookup, aBuffer)

	add("lease", 5, (*machine).lease, newStream, ways("", "", "", "urgent", "collectives"))
	add("adopt", 2, (*machine).adopt, newStream, ways("", "never-captured", "collectives", "legacy"))
	add("release", 3, (*machine).release, running)
	add("record", 3, (*machine).record, anyEvent, running)
	add("wait", 3, (*machine).wait, aStream, anEvent)
	add("await", 2, (*machine).await, anEvent, ways("", "poll"))
	add("sync", 3, (*machine).sync, running)
	add("sync-device", 2, (*machine).syncDevice, ways("", "", "context"))
	add("advance", 5, (*machine).advance, running, count(8))
	add("finish", 3, (*machine).finish)
	add("stall", 2, (*machine).beginStall, running, sizes)
	add("resume", 1, (*machine).endStall)
	add("intrude", 2, (*machine).intrude, capturable, running, aBuffer, sizes)

	add("pool", 3, (*machine).newEagerPool, newPool, ways("", "sleepable", "sleepable", "plain", "limited", "read-only", "read-only", "managed"))
	add("graph-pool", 3, (*machine).newGraphPool, newPool, ways("", "", "", "", "plain", "limited", "ordered", "ordered", "ordered-plain", "ordered-sleepable"))
	add("share", 1, (*machine).share, newPool, aPool)
	add("close-pool", 2, (*machine).closePool, aPool)
	add("limit-pool", 1, (*machine).limitPool, aPool, totals)
	add("reserve-pool", 1, (*machine).reservePool, graphPool, totals)
	add("sleep", 3, (*machine).sleep, aPool, ways("keep", "keep", "discard"))
	add("wake", 6, (*machine).wake, sleeper, ways("", "", "bounded", "cancelled"))
	add("reseat", 2, (*machine).reseat, orderedBuffer, sizes)
	add("reseat-under-work", 2, (*machine).reseatUnderWork, orderedBuffer, sizes, running)
	add("release-inputs", 1, (*machine).releaseInputs, orderedPool)

	add("capture", 7, (*machine).capture, newGraph, capturable, graphPool, ways("", "", "", "", "foreign"))
	add("end", 9, (*machine).end, innermost, ways("", "", "", "", "", "", "", "", "", "unread", "error", "panic", "broken", "unjoined"))
	add("fork", 6, (*machine).fork, capturable, capturing, ways("", "", "raw"))
	add("weak-fork", 2, (*machine).weakFork, capturable, capturing, aBuffer, ways("launch-completion", "programmatic"))
	add("oddity", 2, (*machine).oddity, capturing, ways("allocation", "priority", "priority", "nccl"))
	add("keep-pool", 2, (*machine).keepPool, capturing, eagerPool)
	add("join", 4, (*machine).join, capturing, capturing, ways("", "raw"))
	add("split", 2, (*machine).split, innermost)
	add("transient", 2, (*machine).transient, anOutput)
	add("lasting", 2, (*machine).lasting, newBuffer, innermost, sizes)
	add("launch", 18, (*machine).launch, aGraph, running, ways("", "hidden"))
	add("destroy", 4, (*machine).destroy, aGraph)

	add("lend", 5, (*machine).lend, running, graphPool)
	add("end-lend", 14, (*machine).endLend, lending, ways("", "", "", "", "", "error", "panic"))
	add("lent-transient", 8, (*machine).lentTransient, lentBuffer)
	add("lent-handed", 4, (*machine).lentHanded, lentBuffer, running)
	add("lent-lasting", 3, (*machine).lentLasting, newBuffer, lending, sizes)
	add("prefetch", 2, (*machine).prefetch, managedBuffer, running, ways("", "host"))
	add("host-read", 2, (*machine).hostRead, managedBuffer, running)
	add("host-read-result", 2, (*machine).hostReadResult, aGraph, running)
	add("pin-own", 2, (*machine).pinOwn, aBuffer, running, ways("", "read-only"))

	add("trim", 5, (*machine).trim, totals)
	add("trim-pinned", 1, (*machine).trimPinned)
	add("limit", 1, (*machine).setLimit, totals)
	add("reserve", 1, (*machine).reserve, totals)
	add("snapshot", 1, (*machine).snapshot, ways("", "history", "stacks", "quiet"))
	add("misuse", 2, (*machine).misuse, count(8))
	add("fail", 4, (*machine).fail, count(24), ways("once", "once", "once", "once", "once", "once", "no-memory", "no-memory", "always", "sticky"), ways("", "", "any-call"))
	add("alloc-elastic", 3, (*machine).allocElastic, newBuffer, running, sizes)
	add("alloc-elastic-in", 2, (*machine).allocElasticIn, newBuffer, running, sizes, eagerPool)
	add("back", 7, (*machine).back, anElastic, running, extents)
	add("give-back", 5, (*machine).giveBack, anElastic, extents)
	add("budget", 1, (*machine).budget, running, sizes)
	add("sleep-all", 3, (*machine).sleepAll, ways("keep", "keep", "keep-much", "discard"))
	add("wake-all", 14, (*machine).wakeAll, ways("", "leave", "leave", "beside-trims"))
	add("export-pages", 2, (*machine).exportPages, aBuffer)
	add("heal", 1, (*machine).heal)
	add("close", 1, (*machine).closeEarly, ways("", "bounded"))
	add("spill", 3, (*machine).setSpill, totals)
	add("review-spills", 2, (*machine).reviewSpills)
}

func opNamed(name string) *op {
	if i := slices.IndexFunc(ops, func(o *op) bool { return o.name == name }); i >= 0 {
		return ops[i]
	}
	return nil
}

// resolve replaces the operands that do not fit, and reports whether it could.
func (m *machine) resolve(st *step) bool {
	for i, o := range st.op.operands {
		for tries := 0; o.fits != nil && !o.fits(m, st.args[i]); tries++ {
			if tries == len(o.names) {
				return false
			}
			st.args[i] = (st.args[i] + 1) % len(o.names)
		}
		if !o.numeric {
			st.args[i] = slices.Index(o.names, o.names[st.args[i]])
		}
	}
	return true
}

// way returns the name of the current step's last operand.
func (m *machine) way() string { return m.word(len(m.step.op.operands) - 1) }

func (m *machine) word(i int) string { return m.step.op.operands[i].names[m.step.args[i]] }
