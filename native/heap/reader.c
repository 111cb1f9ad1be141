#include "reader.h"

#include <stdlib.h>
#include <unistd.h>

// The bits of a pagemap entry.
#define PRESENT (1ull << 63)
#define SWAPPED (1ull << 62)
#define FILE_PAGE (1ull << 61)

#define CHANGED 1ull
enum { READ_AHEAD_PAGES = 32, FEWEST_SLOTS = 256, EFFORT_PER_REPORT = 4096 };

void reader_resize(struct reader *reader, uint64_t bytes)
{
	uint64_t count = FEWEST_SLOTS;
	while (2 * count * PAGE <= bytes)
		count *= 2;
	uint64_t *cache = malloc(count * PAGE);
	struct slot *slots = calloc(count, sizeof *slots);
	if (!cache || !slots) {
		free(cache);
		free(slots);
		reader->failure = OUT_OF_MEMORY;
		return;
	}
	free(reader->cache);
	free(reader->slots);
	reader->cache = cache;
	reader->slots = slots;
	reader->slot_mask = count - 1;
	reader_forget(reader);
}

void reader_free(struct reader *reader)
{
	free(reader->cache);
	free(reader->slots);
	free(reader->checksums.entries);
}

void reader_forget(struct reader *reader)
{
	reader->generation++;
	reader->window_pages = 0;
}

void reader_filter(struct reader *reader, struct filter filter)
{
	reader->filter = filter;
	reader->window_pages = 0;
}

bool reader_spend(struct reader *reader, uint64_t effort)
{
	if ((reader->effort += effort) >= EFFORT_PER_REPORT && !reader->failure) {
		reader->effort = 0;
		if (!reader->progress(reader->bytes_read))
			reader->failure = CANCELLED;
	}
	return !reader->failure;
}

static bool passes_filter(const struct reader *reader, uint64_t page, uint64_t entry)
{
	const struct filter *filter = &reader->filter;
	if (!(entry & (filter->skip_swapped ? PRESENT : PRESENT | SWAPPED)))
		return false;
	if (filter->skip_file_pages && entry & FILE_PAGE)
		return false;
	uint64_t checksum = filter->changed_only ? table_get(&reader->checksums, page) : 0;
	return !checksum || checksum & CHANGED;
}

static bool wanted(struct reader *reader, uint64_t page, uint64_t end)
{
	if (page - reader->window_start >= reader->window_pages) {
		uint64_t count = MIN((end - 1) / PAGE - page + 1, WINDOW_PAGES);
		ssize_t got = pread(reader->pagemap, reader->window, 8 * count, 8 * page);
		if (got <= 0)
			reader->failure = TARGET_GONE;
		for (uint64_t i = 0; i < count; i++)
			reader->window[i] = (ssize_t)(8 * i) < got && passes_filter(reader, page + i, reader->window[i]);
		reader->window_start = page;
		reader->window_pages = count;
		reader_spend(reader, 1 + count / 256);
	}
	return reader->window[page - reader->window_start];
}

uint64_t reader_skip(struct reader *reader, uint64_t address, uint64_t end)
{
	for (; address < end && !reader->failure; address = (address | (PAGE - 1)) + 1)
		if (wanted(reader, address / PAGE, MAX(end, reader->ahead)))
			return address;
	return end;
}

static void note_checksum(struct reader *reader, uint64_t page, const uint64_t *words)
{
	uint64_t lanes[4] = {1, 2, 3, 4};
	for (uint64_t i = 0; i < PAGE_WORDS; i += 4)
		for (int lane = 0; lane < 4; lane++)
			lanes[lane] = (lanes[lane] + words[i + lane]) * 0x9e3779b97f4a7c15;
	uint64_t checksum = (mix(mix(mix(mix(lanes[0]) + lanes[1]) + lanes[2]) + lanes[3]) | 2) & ~CHANGED;
	uint64_t *known = table_put(&reader->checksums, page);
	if (!known) {
		reader->failure = OUT_OF_MEMORY;
	} else if ((*known & ~CHANGED) != checksum) {
		bool changed = *known || reader->expect_known;
		reader->changes += changed;
		*known = checksum | changed;
	}
}

const uint64_t *reader_load(struct reader *reader, uint64_t address, uint64_t ahead)
{
	uint64_t page = address / PAGE, slot = page & reader->slot_mask, count = 1;
	if (!page || reader->failure)
		return NULL;
	uint64_t most = MIN(READ_AHEAD_PAGES, reader->slot_mask + 1 - slot);
	while (count < most && (page + count) * PAGE < ahead && wanted(reader, page + count, ahead))
		count++;
	uint64_t *words = &reader->cache[slot * PAGE_WORDS];
	ssize_t got = pread(reader->memory, words, count * PAGE, page * PAGE);
	if (got == 0)
		reader->failure = TARGET_GONE;
	count = got > 0 ? got / PAGE : 0;
	for (uint64_t i = 0; i < count; i++) {
		reader->slots[slot + i] = (struct slot){page + i, reader->generation};
		note_checksum(reader, page + i, words + i * PAGE_WORDS);
	}
	reader->bytes_read += count * PAGE;
	reader_spend(reader, 1 + count);
	return count ? words + address % PAGE / 8 : NULL;
}

uint64_t reader_fresh_word(struct reader *reader, uint64_t address)
{
	uint64_t word;
	return pread(reader->memory, &word, sizeof word, address) == sizeof word ? word : 0;
}
