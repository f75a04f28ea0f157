package cuda

func (d *driver) StreamCreateWithPriority(flags StreamFlags, priority int) (Stream, error) {
	return get[Stream](d.cu.StreamCreateWithPriority, uintptr(flags), uintptr(priority))
}

func (d *driver) StreamDestroy(s Stream) error { return call(d.cu.StreamDestroy, uintptr(s)) }

func (d *driver) StreamGetCtx(s Stream) (Context, error) {
	return ask[Context](d.cu.StreamGetCtx, uintptr(s))
}

func (d *driver) StreamGetPriority(s Stream) (int, error) {
	return widen(ask[int32](d.cu.StreamGetPriority, uintptr(s)))
}

func (d *driver) StreamQuery(s Stream) (bool, error) { return poll(d.cu.StreamQuery, uintptr(s)) }

func (d *driver) StreamSynchronize(s Stream) error { return call(d.cu.StreamSynchronize, uintptr(s)) }

func (d *driver) StreamWaitEvent(s Stream, e Event) error {
	return call(d.cu.StreamWaitEvent, uintptr(s), uintptr(e), 0)
}

func (d *driver) EventCreate(flags EventFlags) (Event, error) {
	return get[Event](d.cu.EventCreate, uintptr(flags))
}

func (d *driver) EventDestroy(e Event) error { return call(d.cu.EventDestroy, uintptr(e)) }

func (d *driver) EventRecord(e Event, s Stream) error {
	return call(d.cu.EventRecord, uintptr(e), uintptr(s))
}

func (d *driver) EventQuery(e Event) (bool, error) { return poll(d.cu.EventQuery, uintptr(e)) }

func (d *driver) EventSynchronize(e Event) error { return call(d.cu.EventSynchronize, uintptr(e)) }

func (d *driver) StreamWriteValue32(s Stream, p DevicePtr, value uint32) error {
	return call(d.cu.StreamWriteValue32, uintptr(s), uintptr(p), uintptr(value), 0)
}

func (d *driver) StreamWaitValue32(s Stream, p DevicePtr, value uint32) error {
	return call(d.cu.StreamWaitValue32, uintptr(s), uintptr(p), uintptr(value), waitGreaterOrEqual)
}

func (d *driver) StreamGetID(s Stream) (uint64, error) {
	return ask[uint64](d.cu.StreamGetId, uintptr(s))
}

// StreamQuestions returns the addresses of cuStreamIsCapturing and cuStreamGetId, for C code that
// cannot afford to enter Go. Either is 0 if the driver lacks it.
func (d *driver) StreamQuestions() (isCapturing, getID uintptr) {
	return uintptr(d.cu.StreamIsCapturing), uintptr(d.cu.StreamGetId)
}
