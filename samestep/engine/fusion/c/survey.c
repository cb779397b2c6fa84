// Says where each tensor of a Python list lies, by asking torch's stable C interface.

typedef int (*Ask)(void *tensor, void *answer);
Ask get_data_ptr, get_device_index, get_device_type, get_dim, get_dtype;
Ask get_sizes, get_storage_offset, get_storage_size, get_strides;
char *(*list_item)(void *list, intptr_t place);
// The plain classes, and where an object keeps its class and its C++ tensor.
void *tensor_class, *parameter_class;
intptr_t class_at, tensor_at;

typedef struct {
    int64_t address;
    int64_t length;  // -1 unless that many entries from `address` are the tensor, and allocated
    int64_t kind;    // its dtype and device
    uint64_t layout; // a hash of its shape and strides
} Place;

static const int64_t item_sizes[] = {1, 1, 2, 4, 8, 2, 4, 8, 0, 0, 0, 1, 0, 0, 0, 2};  // by dtype

// Whether its entries fill a range without gaps or repeats, in any order of its dimensions.
static int is_dense(int64_t dims, const int64_t *sizes, const int64_t *strides, int64_t length) {
    int64_t covered = 1;
    for (int64_t dim = dims - 1; covered < length && dim >= 0; dim--)
        if (sizes[dim] > 1 && strides[dim] == covered) covered *= sizes[dim], dim = dims;
    return covered == length;
}

static uint64_t mixed(uint64_t hash, int64_t number) {
    hash = (hash ^ number) * 0x9e3779b97f4a7c15;
    return hash ^ hash >> 32;
}

static Place place_of(char *object) {
    Place place = {0, -1, 0, 0};
    void *class = *(void **)(object + class_at), *tensor = object + tensor_at;
    int32_t dtype, device, index;
    int64_t dims, offset, bytes, length = 1, *sizes, *strides;
    if ((class != tensor_class && class != parameter_class) || get_dtype(tensor, &dtype) ||
        get_device_type(tensor, &device) || get_device_index(tensor, &index) ||
        get_storage_size(tensor, &bytes) || get_storage_offset(tensor, &offset) ||
        get_dim(tensor, &dims) || get_sizes(tensor, &sizes) || get_strides(tensor, &strides))
        return place;
    place.kind = dtype | device << 8 | (index + 1) << 16;
    for (int64_t dim = 0; dim < dims; dim++) {
        place.layout = mixed(mixed(place.layout, sizes[dim]), sizes[dim] > 1 ? strides[dim] : 0);
        length *= sizes[dim];
    }
    int64_t size = dtype < 16 ? item_sizes[dtype] : 0;
    if (size && (offset + length) * size <= bytes && !get_data_ptr(tensor, &place.address) &&
        place.address && !(place.address & (size - 1)) && is_dense(dims, sizes, strides, length))
        place.length = length;
    return place;
}

void survey(void *list, intptr_t count, Place *places) {
    for (intptr_t at = 0; at < count; at++) places[at] = place_of(list_item(list, at));
}
