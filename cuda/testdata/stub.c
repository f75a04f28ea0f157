// A stand-in for libcuda that records its calls. The test appends a RECORDER
// for each function that is not written out here.
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uint64_t word;

// Mirrored by stubState in stub_test.go.
struct {
	char calls[256]; // the names called, each followed by a space
	word args[14];   // of the last call
	word result;     // what recorders return
	word captureStatus;
	word outArg, outSize; // recorders copy outSize bytes of out to args[outArg]
	word inArg, inSize;   // and inSize bytes at args[inArg] to in
	char out[256], in[256];
} stub;

static int record(const char *name, word *args) {
	size_t used = strlen(stub.calls), length = strlen(name);
	if (used + length + 2 < sizeof stub.calls) strcat(strcat(stub.calls, name), " ");
	memcpy(stub.args, args, sizeof stub.args);
	if (stub.inSize) memcpy(stub.in, (void *)args[stub.inArg], stub.inSize);
	if (stub.outSize) memcpy((void *)args[stub.outArg], stub.out, stub.outSize);
	return stub.result;
}

#define RECORDER(name) \
	int name(word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, word k) { \
		return record(#name, (word[14]){a, b, c, d, e, f, g, h, i, j, k}); \
	}

int stubFast(void) { return 0; }
int stubHasEnv(void) { return getenv("GPUMEM_STUB") != NULL; }

int cuStreamIsCapturing(word stream, int *status) {
	*status = stub.captureStatus;
	return 0;
}

typedef struct { char bytes[64]; } ipcHandle;

int cuIpcOpenMemHandle_v2(word *address, ipcHandle handle, unsigned flags) {
	memcpy(stub.in, &handle, sizeof handle);
	*address = 0x1000 + flags;
	return 0;
}

// The kernel takes (uint64_t, uint32_t).
int cuLaunchKernel(word f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
		unsigned shared, word stream, void **params, void **extra) {
	return record("cuLaunchKernel", (word[14]){f, gx, gy, gz, bx, by, bz, shared, stream,
		*(word *)params[0], *(uint32_t *)params[1], (word)extra});
}

// Graph n has the nodes 1 to n, and node n depends on them all.
static int list(word n, word *nodes, size_t *count) {
	for (size_t i = 0; nodes && i < *count; i++) nodes[i] = i < n ? i + 1 : 0;
	if (!nodes || n < *count) *count = n;
	return 0;
}

int cuGraphGetNodes(word graph, word *nodes, size_t *count) { return list(graph, nodes, count); }

enum { invalidValue = 1, invalidHandle = 400, lossyQuery = 402 };

int cuGraphNodeGetDependencies_v2(word node, word *nodes, word *edges, size_t *count) {
	if (!edges) return lossyQuery;
	for (size_t i = 0; i < *count; i++) edges[i] = 10 * i;
	return list(node, nodes, count);
}

int cuStreamGetCaptureInfo_v3(word stream, int *status, word *id, word *graph, word **nodes, word **edges, size_t *count) {
	static word last[] = {7, 8}, data[] = {0, 2};
	if (!edges) return lossyQuery;
	*status = stub.captureStatus, *id = stream + 1, *graph = stream + 2, *nodes = last, *edges = data, *count = stream == 10 ? 2 : 1;
	return 0;
}

// Function 10 and kernel 20 take (char, uint64_t, short).
static int paramInfo(int known, size_t i, size_t *offset, size_t *size) {
	record("paramInfo", (word[14]){i});
	if (!known) return invalidHandle;
	if (i > 2) return invalidValue;
	*offset = 8 * i, *size = (size_t[]){1, 8, 2}[i];
	return 0;
}

int cuFuncGetParamInfo(word f, size_t i, size_t *offset, size_t *size) { return paramInfo(f == 10, i, offset, size); }
int cuKernelGetParamInfo(word k, size_t i, size_t *offset, size_t *size) { return paramInfo(k == 20, i, offset, size); }

typedef struct {
	word func;
	unsigned shape[7];
	void **params, **extra;
	word kern, ctx;
} kernelNode;

int cuGraphKernelNodeGetParams_v2(word node, kernelNode *out) {
	static size_t size = 6;
	static void *params[] = {"a", "12345678", "yz"};
	static void *bufferFirst[] = {(void *)1, "packed", (void *)2, &size, 0};
	static void *sizeFirst[] = {(void *)2, &size, (void *)9, 0, (void *)1, "packed", 0};
	static void *noSize[] = {(void *)1, "packed", 0};
	static void *empty[] = {0};
	*out = (kernelNode[]){
		{.func = 10, .params = params}, {.kern = 20, .params = params},
		{.func = 10, .extra = bufferFirst}, {.func = 10, .extra = sizeFirst},
		{.func = 10}, {.func = 10, .extra = empty},
		{.func = 10, .extra = noSize}, {.func = 11, .params = params},
	}[node];
	return 0;
}

static int name(int known, const char **out, const char *text) {
	if (known) *out = text;
	return known ? 0 : invalidHandle;
}

int cuFuncGetName(const char **out, word f) { return name(f == 10, out, "function"); }
int cuKernelGetName(const char **out, word k) { return name(k == 20, out, "kernel"); }

// Node n has the operations 1 to n, each with ten times its number as its address.
int cuGraphBatchMemOpNodeGetParams(word node, word *out) {
	static word ops[7][6] = {{1, 10}, {2, 20}, {3, 30}, {4, 40}, {5, 50}, {6, 60}, {7, 70}};
	out[1] = node, out[2] = (word)ops;
	return 0;
}

typedef struct { void *ptr; void (*destroy)(void *); } userObject;

int cuUserObjectCreate(userObject **out, void *ptr, void (*destroy)(void *), unsigned references, unsigned flags) {
	if (references != 1 || flags != 1) return invalidValue;
	*out = malloc(sizeof **out);
	**out = (userObject){ptr, destroy};
	return 0;
}

static void *destroyObject(void *object) {
	((userObject *)object)->destroy(((userObject *)object)->ptr);
	free(object);
	return NULL;
}

// The destructor runs on a thread that Go has never seen.
int cuUserObjectRelease(userObject *object, unsigned count) {
	pthread_t thread;
	if (count != 1) return invalidValue;
	return pthread_create(&thread, NULL, destroyObject, object) || pthread_join(thread, NULL);
}
