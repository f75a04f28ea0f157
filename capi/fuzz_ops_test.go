//go:build linux && cgo

package capi

const (
	miB = 1 << 20

	devices, bufferSlots, streamSlots, poolSlots, graphSlots, checkpointSlots = 2, 12, 5, 4, 4, 2
)

// If a slot does not suit its step, the next that does is taken.
var (
	aDevice     = numbered("d", devices)
	aBuffer     = numbered("b", bufferSlots)
	aStream     = numbered("s", streamSlots)
	aPool       = numbered("p", poolSlots)
	aGraph      = numbered("g", graphSlots)
	aCheckpoint = numbered("c", checkpointSlots)

	sizes  = operand{"4", "500", "516", "90K", "100K", "900K", "1M", "1M+4", "1M+260", "2M", "3M", "4M", "8M", "8M", "16M", "16M", "16M+260", "24M", "32M", "48M", "80M"}
	limits = operand{"0", "0", "2M", "16M", "33M", "64M", "100M"}
)

var ops []*op

// The table refers to itself through the steps that run other steps.
func init() {
	add := func(name string, weight int, run func(*machine, args) bool, operands ...operand) {
		ops = append(ops, &op{name, weight, run, operands})
	}
	add("alloc", 30, (*machine).alloc, aBuffer, aStream, sizes, operand{"filled", "filled", "filled", "unwritten", "cached", "by-go"})
	add("alloc-in", 14, (*machine).allocIn, aBuffer, aStream, sizes, aPool)
	add("alloc-at", 5, (*machine).allocAt, aBuffer, aStream, sizes, aPool)
	add("revive", 2, (*machine).revive, aBuffer)
	add("free", 26, (*machine).free, aBuffer, operand{"now", "quickly"})
	add("fill", 10, (*machine).fill, aBuffer, aStream, operand{"declared", "undeclared", "hidden"})
	add("check", 14, (*machine).check, aBuffer, aStream, operand{"declared", "undeclared", "hidden"})
	add("elastic", 2, (*machine).elastic, aBuffer, aStream, operand{"2M", "8M", "32M"}, aPool)
	add("back", 10, (*machine).back, aBuffer, aStream)
	add("give-back", 3, (*machine).giveBack, aBuffer)
	add("share", 1, (*machine).share, aBuffer, aStream, operand{"live", "freed"})

	add("stream", 6, (*machine).newStream, aStream, aDevice,
		operand{"plain", "announced", "fleeting", "fleeting", "created", "legacy", "per-thread", "lent"}, operand{"declared", "declared", "undeclared"})
	add("retire", 3, (*machine).retire, aStream, operand{"destroy", "destroy", "unsaid", "keep"})
	add("peer", 2, (*machine).addPeer, aDevice)
	add("sync", 2, (*machine).syncStream, aStream)
	add("advance", 2, (*machine).advance, aStream, numbered("", 4))
	add("synchronize", 1, (*machine).synchronize, aDevice)

	add("pool", 3, (*machine).openPool, aPool, aStream, operand{"eager", "plain", "graph", "graph", "graph", "sleepable", "read-only", "scratch", "scratch"})
	add("close-pool", 2, (*machine).closePool, aPool)
	add("limit-pool", 1, (*machine).limitPool, aPool, limits, operand{"live", "growth"})
	add("sleep", 1, (*machine).sleep, aPool, operand{"keep", "keep", "discard"})
	add("wake", 3, (*machine).wake, aPool)
	add("save", 2, (*machine).save, aCheckpoint, aPool)
	add("restore", 3, (*machine).restore, aCheckpoint)

	add("capture", 4, (*machine).capture, aGraph, aStream, aPool, operand{"announced", "announced", "unannounced"})
	add("record", 3, (*machine).record, aGraph, aStream, aPool)
	add("lend", 2, (*machine).lend, aStream, aPool)
	add("go-capture", 1, (*machine).goCapture, aDevice)
	add("fork", 3, (*machine).fork, aStream, aGraph)
	add("transient", 3, (*machine).transient, aBuffer)
	add("end", 10, (*machine).end, aGraph, operand{"well", "well", "well", "well", "failed"})
	add("launch", 10, (*machine).launch, aGraph, aStream)
	add("finish", 2, (*machine).finish, aGraph)

	add("trim", 3, (*machine).trim, aDevice, operand{"all", "for", "by-go", "p0", "p1"})
	add("limit", 1, (*machine).limit, aDevice, limits)
	add("limit-default", 1, (*machine).limitDefault, aDevice, limits)
	add("history", 1, (*machine).setHistory, operand{"on", "off"})
	add("reset", 1, (*machine).reset, aDevice, operand{"peaks", "totals"})
	add("verify", 2, (*machine).verifyAll)
	add("misuse", 1, (*machine).misuse, aStream)
	add("fail", 3, (*machine).fail, numbered("", 16), operand{"once", "once", "no-memory"})
	add("sleep-all", 2, (*machine).sleepAll, aPool, aBuffer, operand{"plainly", "trim", "close-pool"})
	add("budget", 1, (*machine).budget, aBuffer, aStream, sizes)
	add("reopen", 1, (*machine).reopen)
	add("spill", 3, (*machine).spill, aDevice, limits)
}

// pick returns the first of slots, from start on, that is filled and fits, or else nil.
func pick[T any](slots []*T, start int, fits func(*T) bool) *T {
	for i := range slots {
		if x := slots[(start+i)%len(slots)]; x != nil && (fits == nil || fits(x)) {
			return x
		}
	}
	return nil
}

// vacant returns the first empty one of slots, from start on, or else nil.
func vacant[T any](slots []*T, start int) **T {
	for i := range slots {
		if slot := &slots[(start+i)%len(slots)]; *slot == nil {
			return slot
		}
	}
	return nil
}

// each yields what the filled slots hold.
func each[T any](slots []*T) func(func(*T) bool) {
	return func(yield func(*T) bool) {
		for _, x := range slots {
			if x != nil && !yield(x) {
				return
			}
		}
	}
}

// vacate empties the slot that holds x.
func vacate[T any](slots []*T, x *T) {
	for i := range slots {
		if slots[i] == x {
			slots[i] = nil
		}
	}
}
