// Preloaded by `infinishim run --native`. It stands in front of upstream's legacy functions, counts each call by
// caller and layout, and forwards it unchanged. A repeated call takes no lock, allocates nothing and touches no device.
//
// It does without libstdc++: loaded first, the system's copy would hide the newer one that a program brings along.
#include <inttypes.h>
#include <pthread.h>
#include <unwind.h>

#include "arguments.h"
#include "image.h"
#include "journal.h"
#include "modules.h"

// Exceptions only pass through here, and for that C's routine in libgcc will do.
extern "C" int __gcc_personality_v0(int, int, uint64_t, void *, void *);
extern "C" __attribute__((visibility("hidden"), used)) int __gxx_personality_v0(int version, int actions, uint64_t kind,
                                                                                void *exception, void *context) {
    return __gcc_personality_v0(version, actions, kind, exception, context);
}

enum Layer { kNone, kCore, kOps, kDescribe, kLaunch };

struct Stub {
    Function real;
    Layer layer;
    const char *kinds, *exact_axes;  // a character for each argument
    bool is_unreadable;
};

constexpr size_t kMaxArguments = 13;

// Keys are never removed, so finding one needs no lock. Zeroed, it is empty.
struct Table {
    struct Slot {
        uint64_t key;
        void *value;
        uint32_t layouts;
        bool forwards;
        uint16_t reach;  // if it forwards: its function's return address is this many words above the stub's, or 0
    };
    static constexpr size_t kSlots = 1 << 16;
    Slot slots[kSlots];
    size_t used;

    Slot *find(uint64_t key) {
        Slot *slot = place(key);
        return __atomic_load_n(&slot->key, __ATOMIC_ACQUIRE) == (key | 1) ? slot : nullptr;
    }

    bool is_full() const { return used > kSlots / 4 * 3; }

    // Under the lock.
    Slot *insert(uint64_t key, void *value, bool forwards = false) {
        Slot *slot = place(key);
        slot->value = value, slot->forwards = forwards, ++used;
        __atomic_store_n(&slot->key, key | 1, __ATOMIC_RELEASE);
        return slot;
    }

private:
    Slot *place(uint64_t key) {
        for (size_t at = key >> 1;; ++at) {
            const uint64_t seen = __atomic_load_n(&slots[at % kSlots].key, __ATOMIC_ACQUIRE);
            if (!seen || seen == (key | 1)) return &slots[at % kSlots];
        }
    }
};

static Table tallies, descriptors;
static Journal journal;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
// Before glibc 2.35 the unwinder takes the loader's lock, so a fork waits for ours to finish.
static pthread_rwlock_t unwinding = PTHREAD_RWLOCK_INITIALIZER;
static bool has_overflowed;
static __thread int within __attribute__((tls_model("initial-exec")));

// The loader is never called under this lock: it may hold its own while a library's constructor calls an operator.
struct Locked {
    Locked() { pthread_mutex_lock(&mutex); }
    __attribute__((always_inline)) ~Locked() { pthread_mutex_unlock(&mutex); }
};

static const char *prefix() {
    static const char *kept;
    const char *given = kept ? nullptr : getenv("_INFINISHIM_RECORDER");
    return given ? kept = strdup(given) : kept;
}

static uint64_t *append(Entry &entry) { return prefix() ? journal.append(prefix(), entry) : nullptr; }

static bool has_room(const Table &table) {
    if (table.is_full() && !has_overflowed) {
        Entry entry("overflow");
        has_overflowed = true, append(entry);
    }
    return !table.is_full();
}

// So that symbols which the recorder does not know can be reported, and a run that watched nothing too.
static void note_libraries() {
    static uint64_t noted;
    uint64_t loaded = 0;
    any_module([&](const Module &module) { return loaded = mix(loaded, module.inode), false; });
    if (__atomic_exchange_n(&noted, loaded, __ATOMIC_RELAXED) == loaded) return;
    any_module([](const Module &module) {
        if (module.is_recorder() || !Image(module).mentions_upstream()) return false;
        Entry entry("library");
        Locked locked;
        append(entry.add("%s", module.path).end());
        return false;
    });
}

__attribute__((noinline)) static void note_unreadable(Stub &stub) {
    if (__atomic_exchange_n(&stub.is_unreadable, true, __ATOMIC_RELAXED)) return;
    Entry entry("unreadable");
    Locked locked;
    append(entry.add("%s", stub.real.name).end());
}

struct Call {
    Stub &stub;
    const Stub &described;  // whose arguments these are: for the C API, the function that made the descriptor
    const Argument *arguments;
    uintptr_t caller;
    bool is_nested;
    const Word *words;  // in the stub's frame

    uint64_t site_key(uintptr_t from) const { return mix(mix(uintptr_t(&stub), is_nested), from); }
};

// `Call` has short forms, which are compiled into the caller's binary and forward to the library.
__attribute__((noinline)) static Table::Slot *add_site(const Call &call, uint64_t key) {
    note_libraries();
    const bool forwards = call.stub.layer == kOps &&
                          Image(module_at(call.caller)).is_in_function(call.caller - 1, "_ZN6infini3ops8OperatorI");
    Locked locked;
    Table::Slot *slot = tallies.find(key);
    return slot || !has_room(tallies) ? slot : tallies.insert(key, nullptr, forwards);
}

// Unwinding takes over a microsecond. So the place of the return address is kept, and trusted if it holds a known site.
static uintptr_t caller_of(const Call &call, Table::Slot &site) {
    const uint16_t reach = __atomic_load_n(&site.reach, __ATOMIC_RELAXED);
    if (reach && tallies.find(call.site_key(call.words[reach]))) return call.words[reach];
    struct Search { uintptr_t callee, previous, caller, stack; } search{call.caller, 0, 0, 0};
    const auto step = [](_Unwind_Context *context, void *data) {
        Search &search = *static_cast<Search *>(data);
        const bool is_found = search.previous == search.callee;
        (is_found ? search.caller : search.previous) = _Unwind_GetIP(context);
        search.stack = _Unwind_GetCFA(context);
        return is_found ? _URC_END_OF_STACK : _URC_NO_REASON;
    };
    pthread_rwlock_rdlock(&unwinding);
    _Unwind_Backtrace(step, &search);
    pthread_rwlock_unlock(&unwinding);
#ifdef __x86_64__  // where a call pushes it
    const size_t found = (search.stack - uintptr_t(call.words)) / sizeof(Word) - 1;
    if (search.caller && found <= UINT16_MAX && uintptr_t(call.words[found]) == search.caller) {
        __atomic_store_n(&site.reach, uint16_t(found), __ATOMIC_RELAXED);
    }
#endif
    return search.caller;
}

__attribute__((noinline)) static Table::Slot *add_tally(const Call &call, Table::Slot &site, uint64_t key, bool mixed) {
    const Module module = module_at(call.caller);
    const Image image(module);
    const timespec built = image.modified();
    Entry entry("call");
    entry.add("%s", call.stub.real.name).end().add("%s", module.path).end();
    entry.add("%" PRIuPTR " %ld%09ld %d %d", image.linked(call.caller - 1), built.tv_sec, built.tv_nsec,
              call.is_nested, mixed).end();
    for (size_t i = 0; const char kind = call.described.kinds[i]; ++i) {
        const Argument &each = call.arguments[i];
        const bool has_strides = each.present && is_tensor(kind);
        if (each.present) entry.add("%ld", each.value);
        if (has_strides) entry.add(" %ld %ld %ld %ld", each.itemsize, each.device, each.index, each.misalignment);
        for (Word axis = 0; each.present && axis < each.rank; ++axis) entry.add(" %ld", each.shape[axis]);
        for (Word axis = 0; has_strides && axis < each.rank; ++axis) entry.add(" %ld", each.strides[axis]);
        entry.end();
    }
    Locked locked;
    Table::Slot *slot = tallies.find(key);
    if (slot || !has_room(tallies)) return slot;
    __atomic_fetch_add(&site.layouts, 1, __ATOMIC_RELAXED);
    return tallies.insert(key, append(entry));
}

static void count(Call call) {
    const uint64_t site_key = call.site_key(call.caller);
    Table::Slot *site = tallies.find(site_key);
    if (!site && (has_overflowed || !(site = add_site(call, site_key)))) return;
    if (const uintptr_t outer = site->forwards ? caller_of(call, *site) : 0) return call.caller = outer, count(call);
    // The site's first layouts tell sizes apart, its later ones do not, and one tally takes the rest.
    constexpr uint32_t limits[] = {SIZED_LAYOUTS, LAYOUTS, UINT32_MAX};
    for (int tier = 0; tier < 3; ++tier) {
        uint64_t key = mix(site_key, tier);
        for (size_t i = 0; const char kind = tier < 2 ? call.described.kinds[i] : 0; ++i) {
            key = mix(key, layout(kind, call.arguments[i], call.described.exact_axes[i] - '0', tier == 0));
        }
        Table::Slot *tally = tallies.find(key);
        if (!tally && __atomic_load_n(&site->layouts, __ATOMIC_RELAXED) >= limits[tier]) continue;
        if (!tally && !has_overflowed) tally = add_tally(call, *site, key, tier == 2);
        if (tally && tally->value) __atomic_fetch_add(static_cast<uint64_t *>(tally->value), 1, __ATOMIC_RELAXED);
        return;
    }
}

static void count_arguments(Stub &stub, const Word *words, uintptr_t caller, bool is_nested) {
    Argument arguments[kMaxArguments];
    for (size_t i = 0; stub.kinds[i]; ++i) {
        if (!read_argument(stub.kinds[i], words[i], arguments[i])) return note_unreadable(stub);
    }
    count({stub, stub, arguments, caller, is_nested, words});
}

// The C API gives layouts when a descriptor is made, and addresses when it is launched.
struct Description {
    const Stub *stub;  // null if InfiniCore made the descriptor, for a call that is counted already
    Argument arguments[kMaxArguments];
    Word sizes[kMaxArguments][2 * kMaxRank];
};

static void describe(Stub &stub, const Word *words, bool is_nested) {
    const uint64_t key = mix(0, at<Word>(words[1]));
    Table::Slot *slot = descriptors.find(key);
    if (!slot && !is_nested) {
        Locked locked;
        if (has_room(descriptors)) slot = descriptors.insert(key, malloc(sizeof(Description)));
    }
    Description *to = slot ? static_cast<Description *>(slot->value) : nullptr;
    if (!to) return;
    to->stub = nullptr;
    if (is_nested) return;
    for (size_t i = 0; const char kind = stub.kinds[i]; ++i) {
        const bool is_read = kind == 'D' ? read_descriptor(words[i], words[0], to->sizes[i], to->arguments[i])
                                         : read_argument(kind, words[i], to->arguments[i]);
        if (!is_read) return note_unreadable(stub);
    }
    to->stub = &stub;
}

static void count_launch(Stub &stub, const Word *words, uintptr_t caller) {
    const Table::Slot *slot = descriptors.find(mix(0, words[0]));
    const Description *from = slot ? static_cast<Description *>(slot->value) : nullptr;
    if (!from || !from->stub) return;
    Argument arguments[kMaxArguments];
    memcpy(arguments, from->arguments, sizeof arguments);
    for (size_t i = 2; from->stub->kinds[i] == 'D'; ++i) arguments[i].misalignment = words[i + 1] & 15;
    count({stub, *from->stub, arguments, caller, false, words});
}

// Lasts as long as a forwarded call. One entry point calls the next, and only the outermost counts.
class Scope {
public:
    __attribute__((noinline)) Scope(Stub &stub, const Word *words, void *caller) : outer_{within} {
        const int error = errno;
        if (!(real = stub.real.find())) {
            dprintf(2, "infinishim: no loaded library defines %s\n", stub.real.name);
            _exit(127);
        }
        if (!__atomic_load_n(&stub.is_unreadable, __ATOMIC_RELAXED)) {
            if (stub.layer == kLaunch && !outer_) count_launch(stub, words, uintptr_t(caller));
            if (stub.layer <= kOps && stub.layer > outer_) count_arguments(stub, words, uintptr_t(caller), outer_);
        }
        within = stub.layer > outer_ ? stub.layer : outer_;
        errno = error;
    }

    __attribute__((always_inline)) ~Scope() { within = outer_; }

    int described(Stub &stub, const Word *words, int status) const {
        if (status == 0) describe(stub, words, outer_);
        return status;
    }

    void *real;

private:
    const int outer_;
};

// A returned `infinicore::Tensor`. Having no copy, it is built straight in the caller's storage.
struct Returned {
    Returned(const Returned &);
    void *members[2];
};

static Word word(Word value) { return value; }
static Word word(int value) { return value; }
static Word word(float value) { return bits(value); }

#pragma GCC visibility push(default)

#include "stubs.inc"

// For Python, which counts its own calls: sets the layer that this thread is within, and returns the one before.
extern "C" int infinishim_within(int layer) {
    const int before = within;
    within = layer;
    return before;
}

#pragma GCC visibility pop

// The child leaves the parent's counts and file to the parent.
static void after_fork() {
    pthread_mutex_init(&mutex, nullptr), pthread_rwlock_init(&unwinding, nullptr);
    if (tallies.used) memset(&tallies, 0, sizeof tallies);
    journal = {}, has_overflowed = false;
}

__attribute__((constructor)) static void start() {
    prefix();
    pthread_atfork([] { pthread_rwlock_wrlock(&unwinding); }, [] { pthread_rwlock_unlock(&unwinding); }, after_fork);
    note_libraries();
}

__attribute__((destructor)) static void finish() { note_libraries(); }
