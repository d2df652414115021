// Three operators of the engine, over a matrix that is given as its stored bytes:
//
//   Linear(x, weight, scales, bias) is x @ weight + bias, and Lookup(ids, weight, scales) is weight[ids].
//   AdaptedLinear(x, weight, scales, bias, down, up) is Linear's result + x @ down.T @ up. Those two are
//   floats of the attribute `adapter_encoding`, and their size gives the rank.
//
// Of bytes, the engine neither checks the alignment nor needs to know the type.
// An empty tensor stands for no scales or no bias. The attributes `encoding`, `rows` and `columns` describe
// the bytes, and with `transposed` the weight is their transpose. Linear also has `rounded`; see product.h.
// With the optional `number`, which no two nodes share, the engine learns the shape of the result.
// A graph may be a stranger's, so whatever the paths rely on is checked here.
#include <stdio.h>

#include "engine.h"
#include "product.h"

#define DOMAIN "ai.fbmodel.kernels"
#define MISMATCH "MatMul dimension mismatch: the input's last axis is not as long as the weight's first"
#define TRY(call) \
    for (Status *failure = (call); failure;) return failure
#define REQUIRE(fact, message) TRY((fact) ? NULL : engine.CreateStatus(STATUS_FAIL, message))

// An array of numpy has at most 64 axes, and a lookup adds one. No product of two sides can overflow.
enum { MAX_RANK = 65, MAX_SIDE = 1 << 28, MAX_THREADS = 1024 };

static struct {
#define DECLARE(place, name, result, ...) result (*name)(__VA_ARGS__);
    ENGINE_FUNCTIONS(DECLARE)
} engine;

static const Operator linear, adapted, lookup;

typedef struct {
    const Path *path;
    int64_t threads, encoding, rows, columns, transposed, rounded, adapter_encoding;
} Node;

typedef struct {
    void *data;
    const int64_t *shape;
    size_t rank;
    int64_t size;
} Tensor;

// Not knowing a node's path and threads until a session starts keeps them out of plans.
static Status *read_session(void *info, Node *node) {
    void *entries;
    TRY(engine.KernelInfo_GetConfigEntries(info, &entries));
    const char *path = engine.GetKeyValue(entries, "fbmodel.path");
    const char *threads = engine.GetKeyValue(entries, "fbmodel.threads");
    node->path = path ? path_named(path) : NULL;
    node->threads = threads ? most(1, least(strtol(threads, NULL, 10), MAX_THREADS)) : 1;
    engine.ReleaseKeyValuePairs(entries);
    REQUIRE(node->path, "the session names no path that this processor can run");
    return NULL;
}

static bool is_side(int64_t size) { return 1 <= size && size <= MAX_SIDE; }
static bool is_flag(int64_t value) { return value == 0 || value == 1; }

// Where the graph tells how long a row of x is, a wrong length is refused before any run.
static Status *check_depth(void *type, int64_t depth) {
    void *tensor;
    size_t rank;
    int64_t shape[MAX_RANK];
    TRY(engine.CastTypeInfoToTensorInfo(type, &tensor));
    REQUIRE(tensor, "an input is of the wrong type");
    TRY(engine.GetDimensionsCount(tensor, &rank));
    if (!rank || rank >= MAX_RANK) return NULL;
    TRY(engine.GetDimensions(tensor, shape, rank));
    REQUIRE(shape[rank - 1] < 0 || shape[rank - 1] == depth, MISMATCH);
    return NULL;
}

static Status *create(const Operator *op, const void *api, void *info, void **kernel) {
    (void)api;
    Node node = {0};
    TRY(read_session(info, &node));
    TRY(engine.KernelInfoGetAttribute_int64(info, "encoding", &node.encoding));
    TRY(engine.KernelInfoGetAttribute_int64(info, "rows", &node.rows));
    TRY(engine.KernelInfoGetAttribute_int64(info, "columns", &node.columns));
    TRY(engine.KernelInfoGetAttribute_int64(info, "transposed", &node.transposed));
    if (op != &lookup) TRY(engine.KernelInfoGetAttribute_int64(info, "rounded", &node.rounded));
    if (op == &adapted)
        TRY(engine.KernelInfoGetAttribute_int64(info, "adapter_encoding", &node.adapter_encoding));
    REQUIRE(0 <= node.adapter_encoding && node.adapter_encoding < INT8, "an adapter must be of floats");
    REQUIRE(0 <= node.encoding && node.encoding < ENCODINGS, "the weight's encoding is unknown");
    REQUIRE(is_side(node.rows) && is_side(node.columns), "the weight's rows or columns are out of range");
    REQUIRE(is_flag(node.transposed) && is_flag(node.rounded), "transposed and rounded must be 0 or 1");
    REQUIRE(!node.rounded || (node.transposed && is_integer(node.encoding)),
            "only a transposed weight of integers takes a rounded input");
    if (op != &lookup) {
        void *type;
        TRY(engine.KernelInfo_GetInputTypeInfo(info, 0, &type));
        Status *status = check_depth(type, node.transposed ? node.columns : node.rows);
        engine.ReleaseTypeInfo(type);
        TRY(status);
    }
    REQUIRE(*kernel = malloc(sizeof node), "out of memory");
    *(Node *)*kernel = node;
    return NULL;
}

static Status *read_input(void *context, size_t index, int wanted_type, Tensor *tensor) {
    void *value;
    int type;
    TRY(engine.KernelContext_GetInput(context, index, &value));
    REQUIRE(value, "an input is missing");
    TRY(engine.GetTensorElementTypeAndShapeDataReference(value, &type, &tensor->shape, &tensor->rank));
    REQUIRE(type == wanted_type, "an input is of the wrong type");
    REQUIRE(tensor->rank < MAX_RANK, "an input has too many axes");
    uint64_t size = 1; // The other axes of an empty tensor may overflow.
    for (size_t axis = 0; axis < tensor->rank; axis++) size *= (uint64_t)tensor->shape[axis];
    tensor->size = (int64_t)size;
    return engine.GetTensorMutableData(value, &tensor->data);
}

static Status *read_weight(const Node *node, void *context, Matrix *matrix) {
    Tensor data, scales;
    TRY(read_input(context, 1, TYPE_UINT8, &data));
    TRY(read_input(context, 2, TYPE_UINT8, &scales));
    int64_t groups = has_scales_apart(node->encoding) ? node->rows * parts_of(node->columns, GROUP) : 0;
    REQUIRE(data.size == node->rows * row_bytes(node->encoding, node->columns),
            "the weight's size is not that of its rows, columns and encoding");
    REQUIRE(scales.size == groups * 4, "the scales' size is not that of the weight's groups");
    *matrix = (Matrix){node->encoding, node->rows, node->columns, data.data, scales.data};
    return NULL;
}

// It has the first `kept` axes of `input`, and then `width` numbers.
static Status *make_output(void *context, const Tensor *input, size_t kept, int64_t width, float **numbers) {
    int64_t shape[MAX_RANK];
    void *value;
    for (size_t axis = 0; axis < kept; axis++) shape[axis] = input->shape[axis];
    shape[kept] = width;
    TRY(engine.KernelContext_GetOutput(context, 0, shape, kept + 1, &value));
    REQUIRE(value, "the output is missing");
    return engine.GetTensorMutableData(value, (void **)numbers);
}

typedef struct {
    void *context;
    Status *failure;
} Pool;

static void run_on_engine(void *pool, void (*work)(void *, size_t), size_t workers, void *job) {
    Pool *own = pool;
    if (!own->failure) own->failure = engine.KernelContext_ParallelFor(own->context, work, workers, 0, job);
}

static Status *run_linear(const Node *node, void *context, Product *done) {
    Product product = {.transposed = node->transposed, .rounded = node->rounded};
    product.depth = node->transposed ? node->columns : node->rows;
    product.width = node->transposed ? node->rows : node->columns;
    Tensor x, bias;
    TRY(read_input(context, 0, TYPE_FLOAT32, &x));
    TRY(read_weight(node, context, &product.weight));
    TRY(read_input(context, 3, TYPE_FLOAT32, &bias));
    REQUIRE(x.rank && x.shape[x.rank - 1] == product.depth, MISMATCH);
    REQUIRE(!bias.size || bias.size == product.width, "the bias is not as long as a row of the result");
    TRY(make_output(context, &x, x.rank - 1, product.width, &product.y));
    product.rows = x.size / product.depth;
    product.x = x.data;
    product.bias = bias.size ? bias.data : NULL;
    Pool pool = {context, NULL};
    REQUIRE(!product.rows || node->path->multiply(&product, (Threads){node->threads, run_on_engine, &pool}),
            "out of memory");
    *done = product;
    return pool.failure;
}

static Status *compute_linear(void *kernel, void *context) {
    return run_linear(kernel, context, &(Product){0});
}

// So many rows at a time stay in the cache.
enum { ADAPTED_ROWS = 64 };

// At -O2 a compiler may not make vectors of the plain loop.
static void add_to(float *sums, const float *terms, int64_t count) {
    typedef float Four __attribute__((vector_size(16), aligned(4)));
    int64_t at = 0;
    for (; at + 4 <= count; at += 4) *(Four *)(sums + at) += *(const Four *)(terms + at);
    for (; at < count; at++) sums[at] += terms[at];
}

// As three nodes, the engine's own cost for each would be twice that of the arithmetic.
static Status *compute_adapted(void *kernel, void *context) {
    const Node *node = kernel;
    Product base;
    Tensor down, up;
    TRY(read_input(context, 4, TYPE_UINT8, &down));
    TRY(read_input(context, 5, TYPE_UINT8, &up));
    TRY(run_linear(node, context, &base));
    Encoding encoding = node->adapter_encoding;
    int64_t rank = down.size / row_bytes(encoding, base.depth), slab = least(base.rows, ADAPTED_ROWS);
    REQUIRE(is_side(rank) && down.size == rank * row_bytes(encoding, base.depth) &&
                up.size == rank * row_bytes(encoding, base.width),
            "the adapter's sizes are not those of the weight and of one rank");
    if (!slab) return NULL;
    float *low = malloc(slab * (rank + base.width) * sizeof *low);
    REQUIRE(low, "out of memory");
    float *term = low + slab * rank;
    Product first = {{encoding, rank, base.depth, down.data, NULL}, .transposed = true, .y = low};
    Product second = {{encoding, rank, base.width, up.data, NULL}, .x = low, .y = term};
    first.depth = base.depth, first.width = second.depth = rank, second.width = base.width;
    Pool pool = {context, NULL};
    Threads threads = {node->threads, run_on_engine, &pool};
    bool has_room = true;
    for (int64_t row = 0; row < base.rows; row += slab) {
        first.rows = second.rows = least(slab, base.rows - row);
        first.x = base.x + row * base.depth;
        has_room = node->path->multiply(&first, threads) && node->path->multiply(&second, threads);
        if (!has_room || pool.failure) break;
        add_to(base.y + row * base.width, term, second.rows * base.width);
    }
    free(low);
    TRY(pool.failure);
    REQUIRE(has_room, "out of memory");
    return NULL;
}

static void read_column(const Path *path, const Matrix *table, int64_t column, float *numbers) {
    float group[GROUP];
    for (int64_t row = 0; row < table->rows; row++) {
        path->widen_row(table, row, column - column % GROUP, column % GROUP + 1, group);
        numbers[row] = group[column % GROUP];
    }
}

static Status *compute_lookup(void *kernel, void *context) {
    const Node *node = kernel;
    int64_t count = node->transposed ? node->columns : node->rows;
    int64_t width = node->transposed ? node->rows : node->columns;
    Tensor ids;
    Matrix table;
    float *numbers;
    TRY(read_input(context, 0, TYPE_INT64, &ids));
    TRY(read_weight(node, context, &table));
    TRY(make_output(context, &ids, ids.rank, width, &numbers));
    for (int64_t place = 0; place < ids.size; place++, numbers += width) {
        int64_t id = ((const int64_t *)ids.data)[place];
        REQUIRE(-count <= id && id < count, "an index is out of the bounds of its table");
        id += id < 0 ? count : 0;
        if (node->transposed)
            read_column(node->path, &table, id, numbers);
        else
            node->path->widen_row(&table, id, 0, width, numbers);
    }
    return NULL;
}

static Status *inferred_attribute(void *context, const char *name, int64_t *value) {
    void *attribute;
    size_t size;
    TRY(engine.ShapeInferContext_GetAttribute(context, name, &attribute));
    return engine.ReadOpAttr(attribute, ATTRIBUTE_INT, value, sizeof *value, &size);
}

// The engine's fusions need shapes. It reports an unknown rank as 0, and then learns only the type.
static Status *infer_into(const Operator *op, void *context, void *output) {
    void *input;
    size_t rank;
    int64_t shape[MAX_RANK], transposed, width, number;
    const char *names[MAX_RANK];
    char new_names[MAX_RANK][64];
    TRY(engine.SetTensorElementType(output, TYPE_FLOAT32));
    TRY(engine.ShapeInferContext_GetInputTypeShape(context, 0, &input));
    TRY(engine.GetDimensionsCount(input, &rank));
    if (!rank || rank >= MAX_RANK) return NULL;
    TRY(inferred_attribute(context, "number", &number));
    TRY(inferred_attribute(context, "transposed", &transposed));
    TRY(inferred_attribute(context, transposed ? "rows" : "columns", &width));
    REQUIRE(is_side(width), "the weight's rows or columns are out of range");
    TRY(engine.GetDimensions(input, shape, rank));
    TRY(engine.GetSymbolicDimensions(input, names, rank));
    rank += op == &lookup;
    shape[rank - 1] = width;
    names[rank - 1] = "";
    // The engine would take an unknown size without a name for the number -1.
    for (size_t axis = 0; axis < rank; axis++) {
        if (shape[axis] >= 0 || *names[axis]) continue;
        snprintf(new_names[axis], sizeof *new_names, DOMAIN " %lld %d", (long long)number, (int)axis);
        names[axis] = new_names[axis];
    }
    TRY(engine.SetDimensions(output, shape, rank));
    TRY(engine.SetSymbolicDimensions(output, names, rank));
    return engine.ShapeInferContext_SetOutputTypeShape(context, 0, output);
}

// The engine ignores a failure here, and never frees it. `create` refuses what is wrong.
static Status *infer(const Operator *op, void *context) {
    void *output;
    TRY(engine.CreateTensorTypeAndShapeInfo(&output));
    engine.ReleaseStatus(infer_into(op, context, output));
    engine.ReleaseTensorTypeAndShapeInfo(output);
    return NULL;
}

static const char *name_of(const Operator *op) {
    return op == &linear ? "Linear" : op == &adapted ? "AdaptedLinear" : "Lookup";
}
static size_t input_count(const Operator *op) { return op == &linear ? 4 : op == &adapted ? 6 : 3; }
static int input_type(const Operator *op, size_t index) {
    return index != 0 && index != 3 ? TYPE_UINT8 : op == &lookup ? TYPE_INT64 : TYPE_FLOAT32;
}

#pragma GCC diagnostic ignored "-Wunused-parameter"
static const char *provider(const Operator *op) { return "CPUExecutionProvider"; }
static size_t output_count(const Operator *op) { return 1; }
static int output_type(const Operator *op, size_t index) { return TYPE_FLOAT32; }
// Every input and output is required, and lies in ordinary memory.
static int as_usual(const Operator *op, size_t index) { return 0; }

#define OPERATOR(compute)                     \
    {                                         \
        .version = ENGINE_VERSION,            \
        .GetName = name_of,                   \
        .GetExecutionProviderType = provider, \
        .GetInputType = input_type,           \
        .GetInputTypeCount = input_count,     \
        .GetOutputType = output_type,         \
        .GetOutputTypeCount = output_count,   \
        .GetInputCharacteristic = as_usual,   \
        .GetOutputCharacteristic = as_usual,  \
        .GetInputMemoryType = as_usual,       \
        .CreateKernelV2 = create,             \
        .KernelComputeV2 = compute,           \
        .KernelDestroy = free,                \
        .InferOutputShapeFn = infer,          \
    }
static const Operator linear = OPERATOR(compute_linear), lookup = OPERATOR(compute_lookup);
static const Operator adapted = OPERATOR(compute_adapted);

// The engine calls this for each session, and library.py sees to it that no two threads do at once.
EXPORTED Status *RegisterCustomOps(void *options, const EngineBase *base) {
    static void *domain;
    if (!domain) {
        const AnyFunction *table = base->GetApi(ENGINE_VERSION);
        if (!table) return NULL; // So old an engine then refuses the operators as unknown.
#define FIND(place, name, result, ...) engine.name = (result (*)(__VA_ARGS__))table[place];
        ENGINE_FUNCTIONS(FIND)
        TRY(engine.CreateCustomOpDomain(DOMAIN, &domain));
        TRY(engine.CustomOpDomain_Add(domain, &linear));
        TRY(engine.CustomOpDomain_Add(domain, &adapted));
        TRY(engine.CustomOpDomain_Add(domain, &lookup));
    }
    return engine.AddCustomOpDomain(options, domain);
}
