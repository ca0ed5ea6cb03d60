import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;
import org.apache.kafka.streams.KeyValue;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.TopologyTestDriver;
import org.apache.kafka.streams.kstream.*;
import org.apache.kafka.streams.processor.StateStore;
import org.apache.kafka.streams.state.BuiltInDslStoreSuppliers;

/**
 * Runs cases through Kafka Streams. Each line of standard input is "KIND SIZE STEP GRACE" and then, after semicolons,
 * "TOPIC KEY TIMESTAMP VALUE" for each record. Each line of standard output holds that case's results,
 * each after the number of the record that caused it.
 */
public class Driver {
    static final ValueJoiner<String, String, String> PAIR = (left, right) -> left + " " + right;
    static final Aggregator<String, String, String> ADD = (key, value, total) -> total + value + ",";

    public static void main(String[] arguments) throws Exception {
        var properties = new Properties();
        properties.put("state.dir", arguments[0]);
        properties.put("default.key.serde", Serdes.StringSerde.class);
        properties.put("default.value.serde", Serdes.StringSerde.class);
        properties.put("statestore.cache.max.bytes", 0);
        // These stores expire a record to the millisecond. RocksDB's expire whole segments.
        properties.put("dsl.store.suppliers.class", BuiltInDslStoreSuppliers.InMemoryDslStoreSuppliers.class);
        // Results are otherwise held back by the wall clock.
        properties.put("__emit.interval.ms.kstreams.windowed.aggregation__", 0L);
        properties.put("__emit.interval.ms.kstreams.outer.join.spurious.results.fix__", 0L);
        new BufferedReader(new InputStreamReader(System.in)).lines()
                .forEach(line -> System.out.println(run(line.split(";"), properties)));
    }

    static String run(String[] parts, Properties properties) {
        var builder = new StreamsBuilder();
        build(builder, parts[0].split(" ")).to("out");
        try (var driver = new TopologyTestDriver(builder.build(), properties)) {
            var out = driver.createOutputTopic("out", new StringDeserializer(), new StringDeserializer());
            var results = new ArrayList<String>();
            for (int at = 1; at < parts.length; at++) {
                var record = parts[at].split(" ");
                driver.createInputTopic(record[0], new StringSerializer(), new StringSerializer())
                        .pipeInput(record[1], record[3].equals("null") ? null : record[3], Long.parseLong(record[2]));
                for (var result : out.readRecordsToList()) {
                    results.add(at + " " + result.key() + " " + result.timestamp() + " " + result.value());
                }
            }
            return String.join(";", results);
        }
    }

    static KStream<String, String> build(StreamsBuilder builder, String[] shape) {
        Duration size = millis(shape[1]), step = millis(shape[2]), grace = millis(shape[3]);
        KStream<String, String> left = builder.stream("left");
        var within = JoinWindows.ofTimeDifferenceAndGrace(size, grace);
        return switch (shape[0]) {
            case "tumbling", "hopping" -> finals(left.groupByKey()
                    .windowedBy(TimeWindows.ofSizeAndGrace(size, grace).advanceBy(step))
                    .emitStrategy(EmitStrategy.onWindowClose()).aggregate(() -> "", ADD, kept()));
            case "sliding" -> finals(left.groupByKey()
                    .windowedBy(SlidingWindows.ofTimeDifferenceAndGrace(size, grace))
                    .emitStrategy(EmitStrategy.onWindowClose()).aggregate(() -> "", ADD, kept()));
            case "session" -> finals(left.groupByKey()
                    .windowedBy(SessionWindows.ofInactivityGapAndGrace(size, grace))
                    .emitStrategy(EmitStrategy.onWindowClose())
                    .aggregate(() -> "", ADD, (key, first, second) -> first + second, kept()));
            case "inner" -> left.join(builder.<String, String>stream("right"), PAIR, within);
            case "left" -> left.leftJoin(builder.<String, String>stream("right"), PAIR, within);
            case "outer" -> left.outerJoin(builder.<String, String>stream("right"), PAIR, within);
            case "table" -> left.join(builder.<String, String>table("right"), PAIR);
            case "left-table" -> left.leftJoin(builder.<String, String>table("right"), PAIR);
            case "global" -> left.join(builder.<String, String>globalTable("right"), (key, value) -> key, PAIR);
            case "left-global" ->
                    left.leftJoin(builder.<String, String>globalTable("right"), (key, value) -> key, PAIR);
            default -> tables(builder, left.toTable(Materialized.as("rows")), shape[0]).toStream();
        };
    }

    static KTable<String, String> tables(StreamsBuilder builder, KTable<String, String> left, String kind) {
        return switch (kind) {
            case "tables" -> left.join(builder.<String, String>table("right"), PAIR);
            case "left-tables" -> left.leftJoin(builder.<String, String>table("right"), PAIR);
            case "outer-tables" -> left.outerJoin(builder.<String, String>table("right"), PAIR);
            case "foreign" -> left.join(builder.<String, String>table("right"), Driver::reference, PAIR);
            case "left-foreign" -> left.leftJoin(builder.<String, String>table("right"), Driver::reference, PAIR);
            case "regroup" -> left.groupBy((key, value) -> KeyValue.pair(reference(value), value)).aggregate(
                    () -> "0", (key, value, sum) -> plus(sum, value), (key, value, sum) -> plus(sum, "-" + value));
            default -> throw new IllegalArgumentException(kind);
        };
    }

    static String reference(String value) {
        int number = Integer.parseInt(value);
        return number % 5 == 0 ? null : String.valueOf(number % 4);
    }

    static String plus(String sum, String value) {
        return String.valueOf(Integer.parseInt(sum) + Integer.parseInt(value));
    }

    static KStream<String, String> finals(KTable<Windowed<String>, String> totals) {
        return totals.toStream()
                .mapValues((key, total) -> key.window().start() + " " + key.window().end() + " " + total)
                .selectKey((key, total) -> key.key());
    }

    /** With the least retention, a store in memory forgets a window before its final result is sent. */
    static <S extends StateStore> Materialized<String, String, S> kept() {
        return Materialized.<String, String, S>as("totals").withRetention(Duration.ofHours(1));
    }

    static Duration millis(String text) {
        return Duration.ofMillis(Long.parseLong(text));
    }
}
