// Package segments answers "whose is this address?".
//
// A [Segment] is a run of device addresses that one owner holds for one pool. It
// carries that pool's id as a plain value, so summing segments by pool keeps no
// pool alive and touches no use count. An [Index] is a btree of segments in order
// of address:
//
//	                [ 64M | 200M ]
//	               /      |       \
//	[0M pool 0]   [64M pool 3]     [200M pool 0]
//	[16M pool 3]  [130M pool 1]    [264M pool 1]
//
// The allocator keeps one Index for each device. It consults the tree when memory
// changes owner, to look up an address, and to list a snapshot in order. A cache
// hit never does, since a search costs several times as much as a whole hit.
//
// To find addresses in a snapshot, put its segments in an Index of your own, as
// the example does. An Index is not safe for concurrent use.
package segments
