package report

import "github.com/gpumem/gpumem/snapshot"

// word is the report's name for one kind of memory, with the explanation that the report gives wherever the
// name appears.
type word struct {
	Name, Meaning string
}

var (
	reserved = word{"reserved", "memory that the allocator has taken from the driver"}
	live     = word{"live", "buffers that are not freed, at the sizes asked for"}
	padding  = word{"padding", "what rounding up adds to live buffers"}
	pending  = word{"pending", "freed, but another stream may still use it"}
	held     = word{"held", "freed, but a graph uses it"}
	scratch  = word{"scratch", "the working memory of graphs"}
	stranded = word{"stranded", "fragmentation: free, but on a page or segment that is partly in use"}
	idle     = word{"idle", "free for reuse, and can be given back to the driver"}
	asleep   = word{"asleep", "buffers of sleeping pools, which are not on the device"}
	spilled  = word{"spilled", "the parts of live buffers that are in the host's memory, since the device had no room"}
	outside  = word{"outside", "used by other processes, other libraries and the CUDA context"}
	unused   = word{"unused", "room under the limit that nothing had taken"}
)

// stateWords has the word for each state of a block. Stranded and idle bytes lie
// in the same blocks.
var stateWords = [...]word{
	snapshot.Live: live, snapshot.Pending: pending, snapshot.Held: held, snapshot.Scratch: scratch,
	snapshot.Idle: {"free", "stranded or idle"},
}

func (w word) String() string { return w.Name + ": " + w.Meaning }

// amount is so many bytes of one kind.
type amount struct {
	word
	Bytes int64
}

// amounts returns the parts of what is reserved, in the order that they are shown.
func amounts(u snapshot.Usage) []amount {
	return []amount{
		{live, u.Live}, {padding, u.Padding}, {pending, u.Pending}, {held, u.Held}, {scratch, u.Scratch}, {stranded, u.Stranded}, {idle, u.Idle},
	}
}
