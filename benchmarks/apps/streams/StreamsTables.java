import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.ObjectReader;
import com.fasterxml.jackson.databind.ObjectWriter;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.util.Optional;
import java.util.Set;
import org.apache.kafka.common.serialization.Serde;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.common.utils.Bytes;
import org.apache.kafka.streams.KeyValue;
import org.apache.kafka.streams.kstream.Grouped;
import org.apache.kafka.streams.kstream.KStream;
import org.apache.kafka.streams.kstream.KTable;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.kstream.TableJoined;
import org.apache.kafka.streams.processor.StreamPartitioner;
import org.apache.kafka.streams.state.KeyValueStore;

/** The jobs on tables. Every update must come out, so no store has a cache, which would merge them. */
final class StreamsTables {
    public record Row(String key, StreamsApp.Job job) {}

    /** `key` and `n` are those of the row that has just entered, so that the output can be checked. */
    public record Total(long n, String key, long ids) {}

    static final int REFERRED = 10_000;
    static final Serde<StreamsApp.Job> JOBS = json(StreamsApp.Job.class);

    /** The joined table is not stored, as is usual here. */
    static KStream<String, StreamsApp.Done> join(KStream<String, StreamsApp.Job> jobs) {
        KTable<String, StreamsApp.Job> even =
                jobs.filter((key, job) -> job.n() % 2 == 0).toTable(store("even", Serdes.String(), JOBS));
        KTable<String, StreamsApp.Job> odd =
                jobs.filter((key, job) -> job.n() % 2 == 1).toTable(store("odd", Serdes.String(), JOBS));
        return even.outerJoin(odd, StreamsTables::newest).toStream();
    }

    static StreamsApp.Done newest(StreamsApp.Job left, StreamsApp.Job right) {
        return new StreamsApp.Done(Math.max(left == null ? 0 : left.n(), right == null ? 0 : right.n()));
    }

    /** The input is partitioned by its keys' numbers, and the join's own topics must be partitioned alike. */
    static KStream<String, StreamsApp.Done> joinByForeignKey(KStream<String, StreamsApp.Job> jobs) {
        StreamPartitioner<String, Void> byNumber =
                (topic, key, value, partitions) -> Optional.of(Set.of(Integer.parseInt(key) % partitions));
        KTable<String, StreamsApp.Job> referred =
                jobs.filter((key, job) -> job.id() < REFERRED).toTable(store("referred", Serdes.String(), JOBS));
        KTable<String, StreamsApp.Done> pairs = jobs.toTable(store("rows", Serdes.String(), JOBS))
                .join(
                        referred,
                        StreamsTables::reference,
                        (left, right) -> new StreamsApp.Done(left.n() + right.n()),
                        TableJoined.with(byNumber, byNumber));
        return pairs.toStream().filter((key, done) -> done != null);
    }

    /** Eight digits. String.format would take a good part of the job's time. */
    static String reference(StreamsApp.Job job) {
        return String.valueOf(100_000_000 + job.id() % REFERRED).substring(1);
    }

    static KStream<String, StreamsApp.Done> regroup(KStream<String, StreamsApp.Job> jobs) {
        Serde<Row> rows = json(Row.class);
        return jobs.mapValues((key, job) -> new Row(key, job))
                .toTable(store("rows", Serdes.String(), rows))
                .groupBy((key, row) -> KeyValue.pair(row.job().draw(), row), Grouped.with(Serdes.Integer(), rows))
                .aggregate(
                        () -> new Total(0, "", 0),
                        (draw, row, total) -> new Total(row.job().n(), row.key(), total.ids() + row.job().id()),
                        (draw, row, total) -> new Total(0, "", total.ids() - row.job().id()),
                        store("totals", Serdes.Integer(), json(Total.class)))
                .toStream()
                .filter((draw, total) -> !total.key().isEmpty())
                .map((draw, total) -> KeyValue.pair(total.key(), new StreamsApp.Done(total.n())));
    }

    static <K, V> Materialized<K, V, KeyValueStore<Bytes, byte[]>> store(String name, Serde<K> keys, Serde<V> values) {
        return Materialized.<K, V, KeyValueStore<Bytes, byte[]>>as(name)
                .withKeySerde(keys)
                .withValueSerde(values)
                .withCachingDisabled();
    }

    static <T> Serde<T> json(Class<T> type) {
        ObjectReader reader = new ObjectMapper().readerFor(type);
        ObjectWriter writer = new ObjectMapper().writerFor(type);
        return Serdes.serdeFrom(
                (topic, value) -> {
                    try {
                        return value == null ? null : writer.writeValueAsBytes(value);
                    } catch (IOException error) {
                        throw new UncheckedIOException(error);
                    }
                },
                (topic, raw) -> {
                    try {
                        return raw == null ? null : reader.readValue(raw);
                    } catch (IOException error) {
                        throw new UncheckedIOException(error);
                    }
                });
    }
}
