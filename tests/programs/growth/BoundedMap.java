// A healthy JVM. It makes much garbage, so its collector goes on filling the heap that it was given.
// Right result: no finding.
import java.util.Map;
import java.util.TreeMap;

public class BoundedMap {
    public static void main(String[] arguments) throws InterruptedException {
        Map<String, byte[]> recent = new TreeMap<>();
        long warmAt = System.currentTimeMillis() + 20_000;
        for (long turn = 0; ; turn++) {
            recent.put(String.format("%05d", turn % 1000), new byte[2000]);
            if (turn % 10 == 0) Thread.sleep(10);
            if (System.currentTimeMillis() > warmAt) {
                System.out.println("ready " + ProcessHandle.current().pid());
                warmAt = Long.MAX_VALUE;
            }
        }
    }
}
