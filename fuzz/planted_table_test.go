package fuzz

const service = "capi/internal/service/"

// tableBugs are those that the fuzzer of the C table must find.
var tableBugs = []plantedBug{
	{"table-use-skips-fleeting-streams", service + "buffers.go", "return b.Use(st.lease)", "if st.fleeting {\nreturn nil\n}\nreturn b.Use(st.lease)"},
	{"table-reused-handle-taken-for-the-old-stream", service + "fleeting.go", "st == nil || st.id != id", "st == nil"},
	{"table-fleeting-stream-touched-after-its-call", service + "fleeting.go", "st.lease.Entry().Line.EndVisit()", ""},
	{"table-retired-stream-stays-recent", service + "streams.go", "delete(d.streams, st.raw)\n\td.recent.Store(nil)", "delete(d.streams, st.raw)"},
	{"table-undeclared-flag-dropped", service + "streams.go", "lease.Options{Undeclared: on.undeclared()}", "lease.Options{}"},
	{"table-graph-not-read", service + "captures.go", "g.End(made)", "g.End(0)"},
	{"table-closed-pool-lets-inputs-go", service + "captures.go", "g.closeAfter(timeline.Fences{g.device.heap.Device.Whole().Now()})", "g.closeAfter(nil)"},
	{"table-ids-start-again", service + "service.go", "s := &Service{queue: queue,", "lastID.Store(0)\ns := &Service{queue: queue,"},
	{"table-alloc-loses-its-tag", service + "buffers.go", "External: true, Tag: tag}\n\terr", "External: true}\n\terr"},
	{"table-queued-free-outlives-lent-work", service + "work.go", "d.catchUp() //", "//"},
	{"table-miss-holds-a-lock-of-all-devices", service + "buffers.go", "b, err := d.alloc(on, size, from, tag, at)", "s.draining.Lock()\nb, err := d.alloc(on, size, from, tag, at)\ns.draining.Unlock()"},
	{"table-capture-end-waits-under-the-lock", service + "captures.go", "err = g.End(made)", "g.device.mu.Lock()\nerr = g.End(made)\ng.device.mu.Unlock()"},
	{"table-peers-free-unheard", "internal/graph/operands.go", "all = slices.Concat(all, peer.openCaptures())", ""},
	{"table-closed-service-takes-the-next-ones-frees", service + "queue.go", "s.leftQueue = true", ""},
	{"table-live-limit-forgets-the-request", service + "pools.go", "live+request.Size() > limit", "live > limit"},
	{"table-default-limit-binds-every-pool", "internal/mem/pages/store.go", " || payer != nil && payer.side == &s.apart", ""},
	{"table-default-limit-counts-every-pool", "internal/mem/pages/store.go", "if s.apart.bytes > 0 || payer", "if payer"},
	{"table-default-limit-lets-idle-memory-through", "internal/mem/pages/account.go", "size > a.Room()", "false"},
	{"table-chosen-address-always-refused", "internal/mem/arena/position.go", "if !ours ||", "if true || !ours ||"},
	{"table-unannounced-pool-counts-nothing", service + "unannounced.go", ", named.countIn)", ")"},
	{"table-unannounced-graph-keeps-its-pool", service + "unannounced.go", "d.soon(func() error { return u.close(false) })", ""},
	{"table-anchored-memory-swept", "internal/heap/sweep.go", " || anchored(c):", " || !all && anchored(c):"},
	{"table-anchored-memory-borrowed", "internal/heap/neighbours.go", " && !anchored(c)", ""},
	{"table-anchored-mapping-dropped", "internal/mem/arena/stitched.go", "al.keptBy.Store(graphs)", ""},
	{"table-anchored-memory-leaves-under-a-launch", "internal/heap/anchors.go", "anchoredBytes(p) > 0", "false"},
	{"table-checkpoint-notes-one-buffer", service + "checkpoints.go", "append(c.places, place)", "append(c.places[:0], place)"},
	{"table-share-outlives-its-buffer", service + "share.go", "c.LifeOf(i), ", ""},
	{"table-close-under-lent-work", service + "service.go", "d.scratchCalls.Load() > 0", "false"},
	{"table-trim-beside-a-recorded-capture", "internal/stream/timeline/device.go", "d.NoteCapture(delta)", ""},
}
